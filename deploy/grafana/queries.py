"""PromQL for the panels. It uses no recording rule, so a dashboard works once it is imported."""

from dataclasses import dataclass

MIN_OBSERVATIONS = 100


def select_series(metric: str, *matchers: str) -> str:
    all_matchers = ['job=~"$job"', 'instance=~"$instance"', *matchers]
    return f"bpfstat_{metric}{{{', '.join(all_matchers)}}}"


def default_to_zero(count: str) -> str:
    """Make an empty count 0 while daemons report. Without daemons it stays empty."""
    return f"{count} or 0 * count({select_series('build_info')})"


@dataclass(frozen=True)
class Programs:
    """Builds queries that sum the matching programs by the labels `by`, without using prog_id."""

    by: str
    matchers: tuple[str, ...] = ()
    window: str = "$__rate_interval"

    def select_series(self, metric: str, *matchers: str) -> str:
        return select_series(f"program_{metric}", *self.matchers, *matchers)

    def build_rate_query(
        self, metric: str, *matchers: str, also_by: str = "", function: str = "rate"
    ) -> str:
        by = ", ".join(filter(None, (self.by, also_by)))
        return f"sum by ({by}) ({function}({self.select_series(metric, *matchers)}[{self.window}]))"

    def build_cpu_query(self) -> str:
        return self.build_rate_query("cpu_seconds_total")

    def build_runs_query(self) -> str:
        return self.build_rate_query("runs_total")

    def build_time_per_run_query(self) -> str:
        mean = f"{self.build_rate_query('run_seconds_total')} / ({self.build_runs_query()} > 0)"
        unresolved, timed = (
            f"count by ({self.by}) ({self.select_series(metric)})"
            for metric in ("below_resolution", "runs_total")
        )
        return f"{self._require_observations(mean, 'probe|kernel')} unless {unresolved} == {timed}"

    def build_events_per_run_query(self, *matchers: str, also_by: str = "") -> str:
        counts, runs = (
            self.build_rate_query(metric, *matchers, also_by=also_by)
            for metric in ("events_total", "event_runs_total")
        )
        return self._require_observations(f"{counts} / ({runs} > 0)", "probe")

    def build_ipc_query(self) -> str:
        """Compute IPC from probes, or else from samples."""
        events = 'event="instructions"', 'event="cycles"'
        probed = [self.build_events_per_run_query(event) for event in events]
        sampled = [self.build_rate_query("self_events_total", event) for event in events]
        from_samples = self._require_observations(f"{sampled[0]} / ({sampled[1]} > 0)", "sample")
        return f"{probed[0]} / ({probed[1]} > 0) or {from_samples}"

    def build_buckets_query(self, function: str = "rate") -> str:
        return self.build_rate_query("run_duration_seconds_bucket", also_by="le", function=function)

    def build_quantile_query(self, quantile: float) -> str:
        return self._require_observations(
            f"histogram_quantile({quantile}, {self.build_buckets_query()})", "probe"
        )

    def _require_observations(self, ratio: str, methods: str) -> str:
        observations = self.build_rate_query(
            "observations_total", f'method=~"{methods}"', function="increase"
        )
        return f"({ratio} and on ({self.by}) {observations} >= {MIN_OBSERVATIONS})"
