"""The settings file, the flags, and the web configuration."""

import dataclasses
import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bpfstat.cli.main import build_parser
from bpfstat.config import document
from bpfstat.config.addresses import Address, parse_address
from bpfstat.config.daemon import KEYS, Config, load_config
from bpfstat.config.settings import MeasurementConfig, Settings
from bpfstat.errors import UserError
from tests.harness import CHECKOUT
from tests.support.daemon import run_bpfstat

PARSER = build_parser()
PACKAGED_CONFIG = (CHECKOUT / "systemd/bpfstat.yml").read_text()
FULL_CONFIG = """\
select:
  - programs: xdp_lb
    events: [page-faults]
  - cil_*
exclude: [no, 'tag:0123456789abcdef']
events: '{cpu-migrations,minor-faults}'
interval: 250
budget: 2.5
raw: true
isolated_cpus: true
group_by: name
max_programs: 7
max_maps: 9
web:
  listen_address: [':1', '[::1]:2']
  telemetry_path: /m
log:
  level: warn
  format: json
"""


@pytest.fixture(scope="module")
def load_text(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "bpfstat.yml"

    def load_text(content, *flags, flag="--config"):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(PARSER.parse_args(["serve", flag, str(path), *flags]))

    return load_text


def summarize_rules(config):
    return [
        ([s.text for s in rule.selectors], [[e.label for e in g] for g in rule.events])
        for rule in config.measurement.rules
    ]


def test_every_setting_is_parsed(load_text):
    config = load_text(FULL_CONFIG)
    assert summarize_rules(config) == [
        (["xdp_lb"], [["page-faults"]]),
        (["cil_*"], [["cpu-migrations", "minor-faults"]]),
    ]
    assert [s.text for s in config.measurement.exclude] == ["no", "tag:0123456789abcdef"]
    assert config.settings == Settings(interval=0.25, budget=0.025, isolated_cpus=True)
    assert dataclasses.replace(config.measurement, rules=(), exclude=()) == MeasurementConfig(
        raw=True, group_by="name", max_programs=7, maps=True, max_maps=9
    )
    assert config.web_listen_address == (Address("", 1), Address("::1", 2))
    assert config.web_telemetry_path == "/m"
    assert (config.log_level, config.log_format) == ("warn", "json")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *((text, None) for text in ("none", "None", "false", "FALSE", "off", "Off", "no")),
        *((text, Path("/run/bpfstat/bpfstat.sock")) for text in ("true", "On", "YES")),
        ("/run/off", Path("/run/off")),
    ],
)
def test_a_boolean_socket_is_not_a_file_name(load_text, text, expected):
    assert load_text(f"socket: {text}").socket == expected
    assert load_text("socket: /run/other", "--socket", text).socket == expected


def test_only_a_percentage_takes_a_percent_sign(load_text):
    assert load_text("budget: 5%").settings.budget == 0.05
    with pytest.raises(UserError, match="not a percentage"):
        load_text("budget: 5ms")
    with pytest.raises(UserError, match="without a unit"):
        load_text("max_maps: 50%")


def test_filters_and_functions_are_parsed(load_text):
    measurement = load_text(
        "filters:\n  web: comm == nginx, uid != 0\nfunctions: [a, b]"
    ).measurement
    assert [len(f.clauses) for f in measurement.filters.values()] == [2]
    assert [function.name for function in measurement.functions] == ["a", "b"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("filters:\n  web: pid = 1", r":2: filters.web: .*write ==.*\n  pid = 1\n      \^"),
        ("filters:\n  a b: pid == 1", "name the filter with"),
        ("filters:\n" + "".join(f"  f{n}: pid == 1\n" for n in range(9)), "at most 8"),
        ("functions: libc:malloc", "is a user function"),
    ],
)
def test_invalid_filters_and_functions_are_rejected(load_text, text, message):
    with pytest.raises(UserError, match=message):
        load_text(text)


def test_every_flag_has_a_config_key():
    flags = vars(PARSER.parse_args(["serve"])).keys() - {"subcommand", "config", "check_config"}
    assert flags <= {key.replace(".", "_") for key in KEYS}


def test_flags_override_the_file(load_text):
    config = load_text(
        FULL_CONFIG, "-b", "other", "--budget", "50", "--web.listen-address", "localhost:3"
    )
    assert summarize_rules(config) == [(["other"], [["cpu-migrations", "minor-faults"]])]
    assert (config.settings.budget, config.settings.interval) == (0.5, 0.25)
    assert config.web_listen_address == (Address("localhost", 3),)
    assert [
        events for _, events in summarize_rules(load_text(FULL_CONFIG, "-e", "major-faults"))
    ] == [
        [["page-faults"]],
        [["major-faults"]],
    ]


def test_the_packaged_file_lists_every_key_with_its_default(load_text):
    uncommented = re.sub(r"(?m)^( *)#(?=\w)", r"\1", PACKAGED_CONFIG)
    assert (
        load_text("")
        == load_text(PACKAGED_CONFIG)
        == load_text(uncommented)
        == Config(Settings(), MeasurementConfig(maps=True))
    )
    assert load_text("", "-b", "all") == load_text(uncommented, "-b", "all")
    for key in KEYS:
        assert re.search(rf"(?m)^ *{key.rpartition('.')[2]}:", uncommented), key


def test_the_manual_documents_every_key():
    manual = (CHECKOUT / "docs/configuration.md").read_text()
    assert [key for key in KEYS if f"| `{key}` |" not in manual] == []


def test_the_help_states_the_real_defaults():
    text = " ".join(run_bpfstat("serve", "--help").stdout.split())
    documented_defaults = re.findall(r"(--[\w.-]+) \S+ (?:(?! --?\w).)*?\(default: (\S+)\)", text)
    flags = [f"{flag}={default}" for flag, default in documented_defaults]
    assert len(flags) >= 6
    assert load_config(PARSER.parse_args(["serve", *flags])) == Config(
        Settings(), MeasurementConfig(maps=True)
    )


@pytest.mark.parametrize(
    "content",
    [
        FULL_CONFIG.encode("utf-8-sig"),
        FULL_CONFIG.encode("utf-16"),
        FULL_CONFIG.replace("\n", "\r\n"),
        FULL_CONFIG.replace("\n", "  \n\n"),
        FULL_CONFIG.replace("\n", "\t\n"),
        FULL_CONFIG.replace(": ", ":\t"),
        f"---\n{FULL_CONFIG}...\n",
        FULL_CONFIG.replace("budget: 2.5", "Budget: 2.5%")
        .replace("true", "Yes")
        .replace("json", "JSON"),
        FULL_CONFIG.replace("group_by", "group-by").replace(
            "log:\n  level", "log.level: warn\nlog:\n#"
        ),
        FULL_CONFIG.replace("'{", "{").replace("}'", "}"),
    ],
    ids=lambda _: "",
)
def test_encoding_and_spelling_variants_are_equivalent(load_text, content):
    assert load_text(content) == load_text(FULL_CONFIG)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nbudgte: 1", r":2: budgte: unknown key; did you mean 'budget'"),
        ("web:\n  listen_adress: x", r":2: web.listen_adress: .* 'web.listen_address'"),
        ("select:\n- a\n- program: b", r":3: select.program: .* 'programs'"),
        ("select:\n- a\n- type:xdpp", r":3: select: .* 'xdp'"),
        ("select:\n- events: cycles", r":2: select: .* add `programs"),
        ("select:\n- *_lb", r":2: not valid YAML .* quote"),
        ("events: cylces", r":1: events: .* 'cycles'"),
        ("budget: 0", r":1: budget: '0' is not a percentage from 0.01 to 100"),
        ("budget: nan", r"not a percentage"),
        ("interval: 1s", r":1: interval: .* milliseconds"),
        ("group_by: nmae", r"did you mean 'name'"),
        ("raw: maybe", r"choose from true, false"),
        ("raw: [true]", r"expected one value"),
        ("raw: true\nraw: false", r":2: raw: it is set twice"),
        ("group_by: id\ngroup-by: id", r":2: group-by: it is set twice"),
        ("budget:1", r":1: .* a space after the colon"),
        ("web:\n\ttelemetry_path: /m", r":2: .* tabs"),
        ("select: 'a\n\nraw: true", r":1: not valid YAML"),
        ("raw: true\n---\nbudget: 1", r":3: a second document"),
        ("web: {listen_address: 10435}", r"write HOST:PORT"),
        ("web: {listen_address: []}", r"the list is empty"),
        ("web: {telemetry_path: metrics}", r"start with /"),
        ("web: {config_file: missing.yml}", r"/missing.yml: cannot read it"),
        ("exclude: !foo", r"quote the value"),
        (b"select: \xff", r"save it as UTF-8"),
        ('"\\e[31m": 1', r"\\x1b\[31m: unknown key"),
        ("select: " + "[" * 100_000, r"nesting"),
        ("select: " + "[" * 17 + "]" * 17, r"too deep"),
        ("raw:\xa0true\nbudget: 1", r"no-break space"),
        ("```yaml\nraw: true\n```", r":1: .* Markdown fence"),
        ("select: &loop [*loop]", r"too deep"),
        ("a: &a [" + "x," * 300 + "]\nb: [" + "*a," * 300 + "]", r"too many values"),
        ("#" * (document.MAX_BYTES + 1), r"too large"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_errors_name_the_location_and_the_remedy(load_text, text, message):
    with pytest.raises(UserError, match=message):
        load_text(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tls_config: {}", r"did you mean 'tls_server_config'"),
        ("rate_limit: {burst: 1}", r"does not implement"),
        ("tls_server_config: {cipher_suites: [x]}", r"cipher_suites: .* does not implement"),
        ("tls_server_config: {cert_file: , key_file: }", r"cert_file is missing"),
        ("tls_server_config: {cert_file: a, key_file: b}", r"cert_file: cannot read /.*/a"),
        ("tls_server_config: {cert_file: bpfstat.yml, key_file: bpfstat.yml}", r"give a PEM"),
        ("tls_server_config: {min_version: TLS10}", r"'TLS10' is not a choice"),
        ("tls_server_config: {min_version: TLS13, max_version: TLS12}", r"swap them"),
        ("basic_auth_users: {ann: }", r"ann: expected a bcrypt hash"),
        ("basic_auth_users: {ann: secret}", r"ann: expected a bcrypt hash(?!.*secret)"),
        ("http_server_config: {http2: true}", r"HTTP/2"),
        ('http_server_config: {headers: {X-Frame-Options: "a\\nb"}}', r"one line"),
    ],
)
def test_an_invalid_web_configuration_is_rejected(load_text, text, message):
    with pytest.raises(UserError, match=message):
        load_text(text, flag="--web.config.file")


def test_an_empty_web_config_flag_does_not_disable_security(load_text):
    with pytest.raises(UserError, match="empty value"):
        load_text("", "--web.config.file=")


TOKENS = st.sampled_from([*KEYS, "web", "log", "programs", "all", "1", "true", ":0"])
TREES = st.recursive(
    TOKENS | st.text("ab:*{}, \0\ud800", max_size=5) | st.none() | st.integers() | st.floats(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TOKENS, inner, max_size=3),
    max_leaves=6,
)


@given(
    st.dictionaries(TOKENS, TREES, max_size=2).map(json.dumps) | st.text("a:-[]{}&*!?|'\"\\U\n ")
)
def test_any_file_gives_settings_or_a_printable_message(load_text, text):
    try:
        assert isinstance(load_text(text), Config)
    except UserError as error:
        assert str(error).isprintable()


@given(st.ip_addresses().map(str) | st.sampled_from(["", "a-b.example"]), st.integers(0, 65535))
def test_addresses_round_trip(host, port):
    assert parse_address(str(Address(host, port))) == (host, port)


@pytest.mark.parametrize("text", ["10435", "::1:80", "[::1]", "a:65536", "http://a:1", "a..b:1"])
def test_invalid_addresses_are_rejected(text):
    with pytest.raises(UserError, match="HOST:PORT"):
        parse_address(text)


def test_check_config_validates_the_file(tmp_path):
    path = tmp_path / "bpfstat.yml"
    path.write_text(FULL_CONFIG)
    assert run_bpfstat("serve", "--config", path, "--check-config").returncode == 0
    path.write_text("raww: true")
    result = run_bpfstat("serve", "--config", path, "--check-config")
    assert result.returncode == 1
    assert result.stderr == f"bpfstat: {path}:1: raww: unknown key; did you mean 'raw'?\n"
