"""The dashboard of one program in depth."""

from grafana_foundation_sdk.builders.dashboard import Dashboard

from .parts import (
    NO_IPC,
    NO_PROBE,
    TOO_FEW_RUNS,
    Column,
    add_rows,
    build_count_panel,
    build_counter_hosts_panel,
    build_graph_panel,
    build_heatmap_panel,
    build_stat_panel,
    build_table_panel,
    build_variable,
    create_dashboard,
)
from .queries import Programs, select_series

_MATCHERS = ('prog_name="$program"',)
_TOTAL, _BY_HOST = Programs("prog_name", _MATCHERS), Programs("instance", _MATCHERS)


def build_dashboard() -> Dashboard:
    dashboard = create_dashboard(
        "bpfstat-program", "bpfstat / Program", "What one BPF program costs, in depth."
    )
    dashboard.with_variable(build_variable("program", select_series("program_info"), "prog_name"))
    rows = {
        "Now": _build_summary_panels(),
        "Cost": _build_cost_panels(),
        "Single runs": _build_probe_panels(),
        "Measurement": _build_measurement_panels(),
    }
    return add_rows(dashboard, rows)


def _build_summary_panels() -> list:
    probed = _TOTAL.select_series("info", 'method="probe"')
    return [
        build_stat_panel(
            "CPU", "Summed over hosts. 100% is one CPU.", _TOTAL.build_cpu_query(), "percentunit"
        ),
        build_stat_panel("Runs", "Summed over hosts.", _TOTAL.build_runs_query(), "ops").no_value(
            "Not counted"
        ),
        build_stat_panel(
            "Time per run",
            "From entry to return, with tail calls.",
            _TOTAL.build_time_per_run_query(),
            "s",
        ).no_value("Not measured"),
        build_stat_panel(
            "Memory",
            "Of all its copies, without their maps.",
            f"sum({_TOTAL.select_series('memory_bytes')})",
            "bytes",
        ),
        build_count_panel(
            "Hosts with a probe",
            "The row of single runs is empty without one.",
            f"count(count by (instance) ({probed}))",
            if_zero="None: select with -b",
        ),
        build_counter_hosts_panel(),
    ]


def _build_cost_panels() -> list:
    def select_top(query: str) -> dict[str, str]:
        return {"{{instance}}": f"topk(10, {query})"}

    return [
        build_graph_panel(
            "CPU by host",
            "The ten most expensive. 100% is one CPU.",
            "percentunit",
            select_top(_BY_HOST.build_cpu_query()),
        ),
        build_graph_panel(
            "Runs by host",
            "The ten busiest. Runs that a tail call enters are not counted.",
            "ops",
            select_top(_BY_HOST.build_runs_query()),
            "Not counted: it is only tail-called, or runs too often",
        ),
        build_graph_panel(
            "Time per run by host",
            "The ten slowest, from entry to return with tail calls.",
            "s",
            select_top(_BY_HOST.build_time_per_run_query()),
            TOO_FEW_RUNS,
        ),
        build_graph_panel(
            "Instructions per cycle",
            "From probes, tail calls included, or the program's own from samples if enabled.",
            "none",
            {"IPC": _TOTAL.build_ipc_query()},
            NO_IPC,
        ),
    ]


def _build_probe_panels() -> list:
    return [
        build_heatmap_panel(
            "Run time heat map",
            "Runs per second, by duration. Empty unless -b selects the program.",
            Programs("", _MATCHERS).build_buckets_query(),
        ).span(24),
        build_graph_panel(
            "Run time quantiles",
            "Each bucket is twice as wide as the last, so these are accurate within a factor of 2.",
            "s",
            {
                f"p{quantile * 100:.0f}": _TOTAL.build_quantile_query(quantile)
                for quantile in (0.5, 0.9, 0.99)
            },
            NO_PROBE,
        ),
        build_graph_panel(
            "Events per run",
            "The events that -e names and the host can count, with tail calls.",
            "short",
            {"{{event}}": _TOTAL.build_events_per_run_query(also_by="event")},
            "No events: they need a probe (-b), and a PMU or software events (-e)",
        ),
    ]


def _build_measurement_panels() -> list:
    labels = "prog_type, tag, method, owner, attached_to"
    return [
        build_table_panel(
            "Versions and attach points",
            "A tag is a hash of the instructions. With --group-by name, a host counts once.",
            [Column("Programs", f"count by ({labels}) ({_TOTAL.select_series('info')})")],
        ).span(24),
        build_graph_panel(
            "Coverage",
            "The share that was measured, not estimated, on the host where it is lowest.",
            "percentunit",
            {"{{event}}": f"min by (event) ({_TOTAL.select_series('coverage_ratio')})"},
            "This program is only sampled",
        ).span(8),
        build_graph_panel(
            "Observations",
            "The runs or samples that the metrics are based on.",
            "ops",
            {"{{method}}": _TOTAL.build_rate_query("observations_total", also_by="method")},
        ).span(8),
        build_graph_panel(
            "Discarded readings",
            "Runs that a probe counted but did not measure, such as preempted ones.",
            "ops",
            {"{{reason}}": _TOTAL.build_rate_query("discarded_runs_total", also_by="reason")},
            NO_PROBE,
        ).span(8),
    ]
