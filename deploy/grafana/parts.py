"""The panels and variables that both dashboards use."""

import itertools
from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import NamedTuple

from grafana_foundation_sdk.builders import (
    common,
    dashboard,
    heatmap,
    prometheus,
    stat,
    table,
    timeseries,
)
from grafana_foundation_sdk.models import common as enums
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.heatmap import HeatmapColorMode
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from .queries import default_to_zero, select_series

NO_PROBE = "No probed runs: select programs with -b"
NO_IPC = "No IPC: it needs hardware counters, -b or --sample-counters, and 100 observations"
TOO_FEW_RUNS = "Under 100 counted runs, only tail-called, or below resolution"

_SOURCE = enums.DataSourceRef("prometheus", "${datasource}")
_HEIGHT = 8
# Grafana makes $__rate_interval four of these steps, and otherwise assumes a scrape every 15 s.
# A minute is Prometheus's default interval.
_MIN_STEP = "1m"


class Column(NamedTuple):
    title: str
    query: str
    unit: str = "short"


def create_dashboard(uid: str, title: str, description: str) -> dashboard.Dashboard:
    link = (
        dashboard.DashboardLink("bpfstat")
        .type(model.DashboardLinkType.DASHBOARDS)
        .tags(["bpfstat"])
        .include_vars(True)
        .keep_time(True)
        .placement(None)  # The default would hide the links in a menu.
    )
    return (
        dashboard.Dashboard(title)
        .uid(uid)
        .description(description)
        .tags(["bpfstat"])
        .time("now-1h", "now")
        .refresh("1m")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .link(link)
        .with_variable(dashboard.DatasourceVariable("datasource").type("prometheus"))
        .with_variable(_enable_multi_select(build_variable("job", "bpfstat_build_info", "job")))
        .with_variable(
            _enable_multi_select(
                build_variable("instance", 'bpfstat_build_info{job=~"$job"}', "instance")
            )
        )
    )


def add_rows(builder: dashboard.Dashboard, rows: Mapping[str, Sequence]) -> dashboard.Dashboard:
    """Add a row for each heading in `rows`, with its panels."""
    ids = itertools.count(1)
    for title, panels in rows.items():
        builder.with_row(dashboard.Row(title).id(next(ids)))
        for panel in panels:
            builder.with_panel(panel.id(next(ids)))
    return builder


def build_variable(name: str, selector: str, label: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(name)
        .datasource(_SOURCE)
        .query(f"label_values({selector}, {label})")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.ALPHABETICAL_ASC)
    )


def build_stat_panel(title: str, description: str, query: str, unit: str = "short") -> stat.Panel:
    return (
        _configure_panel(stat.Panel(), title, description, [_build_target(query).instant()])
        .unit(unit)
        .color_mode(enums.BigValueColorMode.NONE)
        .graph_mode(enums.BigValueGraphMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .span(4)
        .height(4)
    )


def build_count_panel(title: str, description: str, query: str, if_zero: str) -> stat.Panel:
    value_map = model.ValueMap({"0": model.ValueMappingResult(text=if_zero)})
    return build_stat_panel(title, description, default_to_zero(query)).mappings([value_map])


def build_counter_hosts_panel() -> stat.Panel:
    supported = select_series("event_supported", 'event="cycles"')
    return build_count_panel(
        "Hosts with a PMU",
        "IPC needs hardware counters, which many virtual machines lack. Nothing else does.",
        f"count({supported} == 1)",
        if_zero="None, so no IPC",
    )


def build_graph_panel(
    title: str, description: str, unit: str, queries: Mapping[str, str], if_empty: str = "No data"
) -> timeseries.Panel:
    """Build a time series panel. The keys of `queries` are the legends."""
    targets = [_build_target(query).legend_format(key).range() for key, query in queries.items()]
    legend = (
        common.VizLegendOptions()
        .show_legend(True)
        .display_mode(enums.LegendDisplayMode.LIST)
        .placement(enums.LegendPlacement.BOTTOM)
    )
    panel = _configure_panel(timeseries.Panel(), title, description, targets)
    return panel.unit(unit).min(0).no_value(if_empty).legend(legend)


def build_table_panel(
    title: str, description: str, columns: Sequence[Column], if_empty: str = "-"
) -> table.Panel:
    """Build a table with a row for each set of labels, sorted by the first column."""
    targets = [_build_target(c.query).instant().format(PromQueryFormat.TABLE) for c in columns]
    # Grafana names a value's field after its query only if there are several.
    fields = [f"Value #{letter}" for letter in ascii_uppercase] if columns[1:] else ["Value"]
    organize = {
        "excludeByName": {"Time": True},
        "renameByName": {field: c.title for field, c in zip(fields, columns, strict=False)},
    }
    panel = (
        _configure_panel(table.Panel(), title, description, targets)
        .unit("short")
        .no_value(if_empty)
        .with_transformation(model.DataTransformerConfig("merge", options={}))
        .with_transformation(model.DataTransformerConfig("organize", options=organize))
        .sort_by([common.TableSortByFieldState().display_name(columns[0].title).desc(True)])
        # Labels are text, even those that look like numbers.
        .override_by_field_type("string", [model.DynamicConfigValue("unit", "string")])
    )
    for column in columns:
        panel.override_by_name(column.title, [model.DynamicConfigValue("unit", column.unit)])
    return panel


def build_heatmap_panel(title: str, description: str, buckets: str) -> heatmap.Panel:
    target = _build_target(buckets).format(PromQueryFormat.HEATMAP).legend_format("{{le}}").range()
    colors = heatmap.HeatmapColorOptions().mode(HeatmapColorMode.SCHEME).scheme("Oranges")
    return (
        _configure_panel(heatmap.Panel(), title, description, [target])
        .unit("s")
        .no_value(NO_PROBE)
        .calculate(False)
        .color(colors.steps(64).exponent(0.5))
        .y_axis(heatmap.YAxisConfig().unit("s"))
        .max_data_points(120)
    )


def _enable_multi_select(variable: dashboard.QueryVariable) -> dashboard.QueryVariable:
    # Without a value of its own, "All" would list every host of the fleet in each query.
    all_option = model.VariableOption(selected=True, text="All", value="$__all")
    return variable.multi(True).include_all(True).all_value(".+").current(all_option)


def _build_target(expression: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(_SOURCE).expr(expression).interval(_MIN_STEP)


def _configure_panel(panel, title: str, description: str, targets: Sequence[prometheus.Dataquery]):
    for letter, target in zip(ascii_uppercase, targets, strict=False):
        panel.with_target(target.ref_id(letter))
    return panel.title(title).description(description).datasource(_SOURCE).span(12).height(_HEIGHT)
