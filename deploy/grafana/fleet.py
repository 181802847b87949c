"""The dashboard of all programs on all hosts."""

from grafana_foundation_sdk.builders.dashboard import Dashboard
from grafana_foundation_sdk.models.dashboard import DynamicConfigValue

from . import maps
from .parts import (
    NO_IPC,
    TOO_FEW_RUNS,
    Column,
    add_rows,
    build_count_panel,
    build_counter_hosts_panel,
    build_graph_panel,
    build_stat_panel,
    build_table_panel,
    create_dashboard,
)
from .queries import Programs, select_series

_BY_NAME = Programs("prog_name")
_OVER_RANGE = Programs("prog_name, prog_type", window="$__range")
_CPUS = f"sum by (instance) ({select_series('online_cpus')})"
_HOOKS = f"rate({select_series('hook_cpu_seconds_total')}[$__rate_interval])"
_PROGRAMS = f"rate({select_series('program_cpu_seconds_total')}[$__rate_interval])"
_HOST_CPU = f"sum by (instance) ({_PROGRAMS} or {_HOOKS})"
_HOST_SHARE = f"{_HOST_CPU} / {_CPUS}"
_DETAILS_LINK = {
    "title": "Show this program",
    "url": "/d/bpfstat-program?var-program=${__value.raw:percentencode}"
    "&${datasource:queryparam}&${job:queryparam}&${instance:queryparam}&${__url_time_range}",
}


def build_dashboard() -> Dashboard:
    dashboard = create_dashboard(
        "bpfstat-fleet", "bpfstat / Fleet", "What BPF programs cost, across hosts."
    )
    rows = {
        "Now": _build_summary_panels(),
        "Owners, hooks and cgroups": _build_owner_panels(),
        "Cost": _build_cost_panels(),
        "Maps": maps.build_panels(),
        "Measurement": _build_measurement_panels(),
    }
    return add_rows(dashboard, rows)


def _build_summary_panels() -> list:
    probed = select_series("program_info", 'method="probe"')
    return [
        build_stat_panel(
            "Hosts", "Daemons that are scraped.", f"count({select_series('build_info')})"
        ),
        build_count_panel(
            "Programs",
            "Distinct names among the loaded programs.",
            f"count(count by (prog_name) ({select_series('program_info')}))",
            if_zero="None loaded",
        ),
        build_count_panel(
            "Probed programs",
            "Names with a probe on some host. Only these have events per run and histograms.",
            f"count(count by (prog_name) ({probed}))",
            if_zero="None: select with -b",
        ),
        build_counter_hosts_panel(),
        build_stat_panel(
            "CPUs in BPF",
            "How many CPUs all programs and their hooks keep busy.",
            f"sum({_HOST_CPU})",
        ).decimals(2),
        build_stat_panel(
            "Busiest host",
            "The largest share of any host's CPUs that BPF programs and their hooks use.",
            f"max({_HOST_SHARE})",
            "percentunit",
        ),
    ]


def _build_owner_panels() -> list:
    def build_query(by: str, metric: str, *matchers: str, window: str = "$__rate_interval") -> str:
        series = select_series(f"{metric}_cpu_seconds_total", *matchers)
        return f"sum by ({by}) (rate({series}[{window}]))"

    def build_column(title: str, *matchers: str) -> Column:
        query = build_query("owner", "owner", *matchers, window="$__range")
        return Column(title, query, "percentunit")

    parts = [build_column(p.title(), f'part="{p}"') for p in ("programs", "hooks", "process")]
    return [
        build_table_panel(
            "Owners by cost",
            "Averages over the time range, summed over hosts. 100% is one CPU.",
            [build_column("Total"), *parts],
        ),
        build_graph_panel(
            "CPU by owner",
            "The ten most expensive, with their programs, hooks and processes. 100% is one CPU.",
            "percentunit",
            {"{{owner}}": f"topk(10, {build_query('owner', 'owner')})"},
        ),
        build_graph_panel(
            "CPU by hook",
            "The kernel's time to dispatch to programs, estimated from samples. 100% is one CPU.",
            "percentunit",
            {"{{hook}}": build_query("hook", "hook")},
            "No program is on a hook, or samples are unavailable",
        ),
        build_graph_panel(
            "CPU by cgroup",
            "The ten services or pods with the most CPU time in one owner's programs and hooks, "
            "estimated from samples. 100% is one CPU.",
            "percentunit",
            {"{{cgroup}} for {{owner}}": f"topk(10, {build_query('cgroup, owner', 'cgroup')})"},
            "No samples in programs or hooks, or no cgroup v2",
        ),
    ]


def _build_cost_panels() -> list:
    def select_top(query: str) -> dict[str, str]:
        return {"{{prog_name}}": f"topk(10, {query})"}

    programs = build_table_panel(
        "Programs by cost",
        "Averages over the time range, summed over hosts. 100% is one CPU. A name is a link.",
        [
            Column("CPU", _OVER_RANGE.build_cpu_query(), "percentunit"),
            Column("Runs", _OVER_RANGE.build_runs_query(), "ops"),
            Column("Time per run", _OVER_RANGE.build_time_per_run_query(), "s"),
        ],
    )
    return [
        programs.span(24).override_by_name(
            "prog_name", [DynamicConfigValue("links", [_DETAILS_LINK])]
        ),
        build_graph_panel(
            "CPU by program",
            "The ten most expensive, summed over hosts. 100% is one CPU.",
            "percentunit",
            select_top(_BY_NAME.build_cpu_query()),
        ),
        build_graph_panel(
            "CPU share by host",
            "The ten hosts that spend most of their CPUs in BPF programs and their hooks.",
            "percentunit",
            {"{{instance}}": f"topk(10, {_HOST_SHARE})"},
        ),
        build_graph_panel(
            "Runs", "The ten that run most often.", "ops", select_top(_BY_NAME.build_runs_query())
        ).span(8),
        build_graph_panel(
            "Time per run",
            "The ten slowest, from entry to return with tail calls.",
            "s",
            select_top(_BY_NAME.build_time_per_run_query()),
            TOO_FEW_RUNS,
        ).span(8),
        build_graph_panel(
            "Instructions per cycle",
            "The ten lowest, which wait most for memory. From probes, or from samples if enabled.",
            "none",
            {"{{prog_name}}": f"bottomk(10, {_BY_NAME.build_ipc_query()})"},
            NO_IPC,
        ).span(8),
    ]


def _build_measurement_panels() -> list:
    overhead = f"rate({select_series('overhead_seconds_total')}[$__rate_interval])"
    return [
        build_table_panel(
            "Methods",
            "The most accurate method in use: probe, kernel statistics or samples.",
            [Column("Programs", f"count by (method) ({select_series('program_info')})")],
        ),
        build_table_panel(
            "Selected but not probed",
            "These keep their other metrics. `bpfstat list` and `bpfstat doctor` explain reasons.",
            [
                Column(
                    "Programs",
                    f"count by (prog_name, reason) ({select_series('program_unprobed')})",
                )
            ],
            if_empty="None",
        ),
        build_graph_panel(
            "bpfstat's overhead",
            "Its estimated CPU time in the kernel, on the host where that is highest. "
            "100% is one CPU.",
            "percentunit",
            {"{{method}}": f"max by (method) ({overhead})"},
        ),
        build_graph_panel(
            "Collection age",
            "The oldest snapshot's age at a scrape. It rises steadily if a daemon has stalled.",
            "s",
            {"oldest": f"max({select_series('collection_age_seconds')})"},
        ),
    ]
