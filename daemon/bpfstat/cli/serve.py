"""Measure every program, and serve the metrics to Prometheus."""

import gc
import signal
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack

from .. import logs
from ..config.daemon import Config, load_config
from ..config.declarations import get_options
from ..discover import access
from ..service.signals import Signals
from .flags import add_settings
lazy from ..engine.local import LocalEngine
lazy from ..ipc.server import SocketServer
lazy from ..service.daemon import STOP_SIGNALS, Daemon
lazy from ..service.exporter_process import ExporterProcess

EXAMPLES = """
  bpfstat serve                          runs and CPU time of every program
  bpfstat serve -b xdp_lb,'cil_*'        and cycles, instructions and a histogram of these
  bpfstat serve -b all -e cycles,LLC-load-misses --web.listen-address :10435
  bpfstat serve --config /etc/bpfstat/bpfstat.yml --check-config
"""


def add_arguments(parser: ArgumentParser) -> None:
    add_settings(parser, "select", "exclude", "events", "interval", "budget", "raw")
    add_settings(parser, "isolated_cpus", "sample_counters", "group_by", "max_programs", "max_maps")
    add_settings(parser, *get_options(Config))
    parser.add_argument(
        "--config",
        metavar="FILE",
        help="a YAML file of settings, read again on SIGHUP; flags override it",
    )
    parser.add_argument(
        "--check-config",
        action="store_true",
        help="check the flags and files, and exit; loads nothing into the kernel",
    )


def run(args: Namespace) -> int:
    """This process is the collector, and it starts the exporter."""
    config = load_config(args)
    if args.check_config:
        print("The configuration is valid.")
        return 0
    logs.configure_logging(config.log_level, config.log_format)
    access.require_access()
    with ExitStack() as engine_stack, ExitStack() as server_stack:
        signals = engine_stack.enter_context(Signals(*STOP_SIGNALS, signal.SIGHUP))
        # The exporter starts first, so that a port in use is detected before anything is loaded. It
        # also ends first, so that no request is served while the probes detach.
        exporter = server_stack.enter_context(ExporterProcess(config))
        exporter.wait_until_listening()
        engine = engine_stack.enter_context(LocalEngine(config.settings))
        daemon = Daemon(
            args, config, engine, exporter, server_stack.enter_context(SocketServer(engine))
        )
        gc.freeze()  # These objects are permanent, so the garbage collector need not scan them.
        daemon.run(signals)
    return 0
