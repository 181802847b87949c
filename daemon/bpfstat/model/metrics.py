"""Every metric's name, type, labels and help text. The names are an API: never change one."""

from typing import NamedTuple

PROGRAM_LABELS = ("prog_id", "prog_name", "prog_type")
MAP_LABELS = ("map_id", "map_name", "map_type")


class Metric(NamedTuple):
    name: str  # as in PromQL
    type: str
    labels: tuple[str, ...]
    help: str


class Series(NamedTuple):
    """One value with its declaration, so that the exporter needs no code for the metric."""

    metric: Metric
    value: float
    labels: tuple[str, ...] = ()


METRICS: list[Metric] = []


def _add_metric(name: str, help_text: str, *labels: str, kind: str = "") -> Metric:
    kind = kind or ("counter" if name.endswith("_total") else "gauge")
    METRICS.append(Metric(f"bpfstat_{name}", kind, labels, help_text))
    return METRICS[-1]


def _add_program_metric(name: str, help_text: str, *labels: str, kind: str = "") -> Metric:
    return _add_metric(f"program_{name}", help_text, *PROGRAM_LABELS, *labels, kind=kind)


INFO = _add_program_metric(
    "info",
    "Always 1. The method is the most accurate in use: probe, kernel, sample or none.",
    *("method", "tag", "owner", "attached_to"),
)
RUNS = _add_program_metric("runs_total", "Runs, excluding those entered by a tail call.")
RUN_SECONDS = _add_program_metric("run_seconds_total", "Entry-to-return time, with tail calls.")
CPU_SECONDS = _add_program_metric(
    "cpu_seconds_total", "CPU time, helpers included. Add the hooks' for the host's BPF time."
)
CPU_INCLUDES_CALLEES = _add_program_metric(
    "cpu_includes_callees", "1 if the CPU time includes that of the programs that it tail-calls."
)
SELF_EVENTS = _add_program_metric(
    "self_events_total", "Its own cycles and instructions, with --sample-counters.", "event"
)
EVENTS = _add_program_metric(
    "events_total",
    "The count of `perf stat -b`: from probes, tail calls included, scaled up to all runs.",
    "event",
)
EVENT_RUNS = _add_program_metric(
    "event_runs_total", "Runs that the event count is scaled to: divide by this.", "event"
)
DURATION = _add_program_metric("run_duration_seconds", "Time of each run.", kind="histogram")
COVERAGE = _add_program_metric(
    "coverage_ratio", "Fraction of the last interval measured, not estimated.", "event"
)
OBSERVATIONS = _add_program_metric(
    "observations_total", "Runs or samples that the values are based on.", "method"
)
BELOW_RESOLUTION = _add_program_metric(
    "below_resolution", "1 if the time per run is within the error of the subtracted overhead."
)
DISCARDED = _add_program_metric(
    "discarded_runs_total", "Runs that were counted but whose readings were discarded.", "reason"
)
RECURSION_MISSES = _add_program_metric(
    "recursion_misses_total", "Runs skipped during another run, where the kernel counts them."
)
LINK_MISSES = _add_program_metric(
    "link_misses_total", "Events that its kprobe links lost before it ran, since Linux 6.7."
)
MEMORY = _add_program_metric("memory_bytes", "The program's kernel memory, without its maps.")
INSTANCES = _add_program_metric("instances", "Loaded programs merged into these series.")
NEWEST_ID = _add_program_metric("newest_id", "Highest id of merged programs; a reload raises it.")
RUNS_ABSENT = _add_program_metric(
    "runs_absent", "1 while it runs too often for its runs to be counted or estimated.", "reason"
)
UNPROBED = _add_program_metric("unprobed", "1 for a selected program that has no probe.", "reason")


def _add_filter_metric(name: str, help_text: str, *labels: str, kind: str = "") -> Metric:
    return _add_metric(f"filter_{name}", help_text, *PROGRAM_LABELS, "filter", *labels, kind=kind)


FILTER_RUNS = _add_filter_metric("runs_total", "Runs that a filter matched.")
FILTER_DROPPED = _add_filter_metric("dropped_total", "Runs that a filter rejected.")
FILTER_RUN_SECONDS = _add_filter_metric("run_seconds_total", "Run time of the matched runs.")
FILTER_EVENTS = _add_filter_metric("events_total", "Event count of the matched runs.", "event")
FILTER_DURATION = _add_filter_metric(
    "run_duration_seconds", "Time of each matched run.", kind="histogram"
)
FILTER_REFUSED = _add_filter_metric(
    "refused", "1 if it asks about a task, and the program runs on behalf of none."
)

HOOK_CPU_SECONDS = _add_metric(
    "hook_cpu_seconds_total", "Kernel CPU time to dispatch to programs; from samples.", "hook"
)
HOOK_UNSEEN = _add_metric(
    "hook_unseen", "1 if samples miss this part of a hook in use.", "hook", "part"
)
OWNER_CPU_SECONDS = _add_metric(
    "owner_cpu_seconds_total",
    "An owner's CPU time. The part is programs, hooks or process.",
    *("owner", "part"),
)
CGROUP_CPU_SECONDS = _add_metric(
    "cgroup_cpu_seconds_total",
    "CPU time in an owner's programs and hooks that is charged to a cgroup; from samples.",
    *("cgroup", "owner"),
)
CGROUPS_UNAVAILABLE = _add_metric(
    "cgroups_unavailable", "1 if costs cannot be charged to cgroups here.", "reason"
)

FUNCTION_DURATION = _add_metric(
    "function_duration_seconds", "Time of each kernel function call.", "function", kind="histogram"
)
FUNCTION_CALLS = _add_metric(
    "function_calls_total", "Calls, whether they could be timed or not.", "function"
)
FUNCTION_TIMED = _add_metric("function_timed", "0 if this kernel cannot time it.", "function")


def _add_map_metric(name: str, help_text: str, *labels: str) -> Metric:
    return _add_metric(f"map_{name}", help_text, *MAP_LABELS, *labels)


MAP_INFO = _add_map_metric("info", "Always 1.", "owner")
MAP_MEMORY = _add_map_metric("memory_bytes", "Kernel memory. The sum is the host's total for maps.")
MAP_ENTRIES = _add_map_metric("entries", "Entries in use, or a ring buffer's unread bytes.")
MAP_MAX_ENTRIES = _add_map_metric("max_entries", "Capacity, in entries or a ring buffer's bytes.")
MAP_FILL = _add_map_metric("fill_ratio", "Entries / capacity; for merged maps, the maximum.")
MAPS = _add_metric("maps", "The loaded maps that were read.")
MAPS_OVER_CAP = _add_metric("maps_over_cap", 'Maps that are summed under the name "(other)".')
MAPS_UNREAD = _add_metric("maps_unread", "Maps that are skipped because their type is unknown.")
MAPS_UNCOUNTED = _add_metric("maps_uncounted", "Fillable maps without an entry count.", "reason")
MAPS_NOMINAL = _add_metric(
    "maps_memory_nominal", "1 if the kernel computes maps' memory from capacity, not from use."
)
MAPS_AGE = _add_metric("maps_age_seconds", "Age of the oldest map reading.")
OWNER_MEMORY = _add_metric(
    "owner_memory_bytes", "An owner's kernel memory. The part is maps or programs.", "owner", "part"
)

EVENT_SUPPORTED = _add_metric("event_supported", "1 if this host can count the event.", "event")
UNAVAILABLE = _add_metric(
    "method_unavailable", "1 for a method that cannot be used here.", "method", "reason"
)
INTERNAL_ERRORS = _add_metric(
    "internal_errors_total", "Bugs that made a component restart; see the log.", "component"
)
ONLINE_CPUS = _add_metric("online_cpus", "Divide CPU time by this for a share of the host.")
SKIPPED_CPUS = _add_metric("skipped_cpus", "Isolated CPUs, on which nothing is sampled or opened.")
OVER_CAP = _add_metric("programs_over_cap", 'Programs that are summed under the name "(other)".')
OVERHEAD = _add_metric(
    "overhead_seconds_total", "bpfstat's estimated CPU time in the kernel, on all CPUs.", "method"
)
BUDGET = _add_metric("budget_ratio", "Maximum fraction of any one CPU for optional measurement.")
SUBTRACTED_SECONDS = _add_metric(
    "subtracted_seconds", "Measurement overhead subtracted from each run's time.", "method"
)
SUBTRACTED_SECONDS_ERROR = _add_metric(
    "subtracted_error_seconds", "Error of the subtracted time.", "method"
)
SUBTRACTED_EVENTS = _add_metric(
    "subtracted_events", "Probe overhead subtracted from each run's event count.", "event"
)
SUBTRACTED_EVENTS_ERROR = _add_metric(
    "subtracted_error_events", "Error of the subtracted count.", "event"
)
COLLECTION_SECONDS = _add_metric("collection_duration_seconds", "Duration of the last collection.")
COLLECTION_AGE = _add_metric("collection_age_seconds", "Age of this scrape's snapshot.")
RELOAD_SUCCESSFUL = _add_metric(
    "config_last_reload_successful", "0 if the last reload failed, and the previous settings apply."
)
RELOAD_TIMESTAMP = _add_metric(
    "config_last_reload_success_timestamp_seconds", "When the settings in use were read."
)
BUILD = _add_metric("build_info", "Always 1.", "version")
