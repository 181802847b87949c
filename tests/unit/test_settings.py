"""One declaration gives a setting its flag, its YAML key and its wire field."""

import dataclasses
import os
import shutil
import subprocess
import sys

import pytest
from msgspec import msgpack

from bpfstat import __version__
from bpfstat.cli.main import build_parser
from bpfstat.config.daemon import load_config
from bpfstat.config.settings import MeasurementConfig
from bpfstat.ipc import protocol, wire
from tests.harness import CHECKOUT

DECLARATION = """\
    toy_depth: Annotated[
        int,
        Option("the toy's depth", "3", {"type": make_number_parser(1, 99, int), "metavar": "N"}),
        WireField(client.Count, 0, lambda depth: min(depth, 10)),
    ] = 3
"""
REGISTRATION = '    add_settings(parser, "toy_depth")\n'
# Prints the value that `serve` reads, and the value that a daemon would decode from a client.
SCRIPT = """
from bpfstat.cli.main import build_parser
from bpfstat.config.daemon import load_config
from bpfstat.ipc.protocol import REQUESTS, Add, decode_query, encode_query

config = load_config(build_parser().parse_args()).measurement
request = REQUESTS.decode(REQUESTS.encode(Add(encode_query(config), True)))
print(config.toy_depth, decode_query(request.query, ()).toy_depth)
"""


@pytest.fixture(scope="module")
def run_with_toy(tmp_path_factory):
    """Run SCRIPT on a copy of the package to which only the toy setting was added."""
    directory = tmp_path_factory.mktemp("toy")
    package = shutil.copytree(CHECKOUT / "daemon/bpfstat", directory / "bpfstat")
    settings_file, next_field = package / "config/settings.py", "    is_client:"
    settings_file.write_text(
        settings_file.read_text().replace(next_field, DECLARATION + next_field)
    )
    command_file, next_flags = package / "cli/serve.py", "    add_settings(parser, *get_options("
    command_file.write_text(command_file.read_text().replace(next_flags, REGISTRATION + next_flags))
    environment = os.environ | {"PYTHONPATH": f"{directory}:{CHECKOUT / 'skel'}"}

    def run_script(yaml_text, *flags):
        (config_file := directory / "bpfstat.yml").write_text(yaml_text)
        command = [sys.executable, "-Pc", SCRIPT, "serve", "--config", config_file, *flags]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        return " ".join((result.stdout + result.stderr).split())

    return run_script


@pytest.mark.parametrize(
    ("yaml_text", "flags", "expected"),
    [
        ("", (), "3 3"),
        ("toy_depth: 5", (), "5 5"),
        ("toy_depth: 5", ("--toy-depth", "7"), "7 7"),
        ("", ("--toy-depth", "50"), "50 10"),
    ],
)
def test_a_toy_setting_is_a_flag_a_key_and_a_wire_field(run_with_toy, yaml_text, flags, expected):
    assert run_with_toy(yaml_text, *flags) == expected


def test_a_toy_setting_has_help_and_validation(run_with_toy):
    assert "--toy-depth N the toy's depth (default: 3)" in run_with_toy("", "--help")
    assert ":1: toy_depth: '0' is not a whole number from 1 to 99" in run_with_toy("toy_depth: 0")


def test_a_measurement_survives_the_round_trip():
    flags = "serve -b 7,lb_* --exclude type:lsm -e {cs,faults},runs --raw --group-by name"
    config = load_config(build_parser().parse_args(flags.split())).measurement
    decoded = protocol.decode_query(protocol.encode_query(config), forbidden=())
    assert decoded == dataclasses.replace(config, is_client=True)


def test_a_client_cannot_set_a_field_without_a_wire_declaration():
    field_names = {field.name for field in dataclasses.fields(MeasurementConfig)}
    denied_names = field_names - {*protocol.Query.__struct_fields__}
    assert denied_names == {
        *("rules", "forbidden", "is_client", "probe_hot_programs"),
        *("functions", "pids", "function_filter"),
    }

    def decode_request(query):
        body = __version__, wire.compute_checksum(protocol.Request), ("Add", query, True)
        return protocol.REQUESTS.decode(wire.MAGIC + msgpack.encode(body))

    assert decode_request({"raw": True}).query == protocol.Query(raw=True)
    for name in (*denied_names, "budget"):
        with pytest.raises(wire.WireError, match="unknown field"):
            decode_request({name: True})
