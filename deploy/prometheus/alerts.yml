# Alerts. They need rules.yml; docs/monitoring.md says what to do about each.
groups:
  - name: bpfstat.alerts
    rules:
      - alert: BpfstatCpuHigh
        expr: instance:bpfstat_cpu_share:rate5m > 0.1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: BPF programs and their hooks use a large share of a host's CPU time.
          description: >-
            BPF programs and their hooks use {{ $value | humanizePercentage }} of all CPUs on
            {{ $labels.instance }}. `bpfstat top --by owner` shows their owners.

      # The baseline hour ends before any reload of the last hour. A reload shows as
      # a new prog_id, or with --group-by name as a change of the newest id.
      - alert: BpfstatCostRegressed
        expr: |
          program:bpfstat_run_seconds:mean5m
            / avg_over_time(program:bpfstat_run_seconds:mean5m[1h] offset 1h) > 1.25
          and program:bpfstat_run_seconds:mean5m
            - avg_over_time(program:bpfstat_run_seconds:mean5m[1h] offset 1h) > 20e-9
          and ignoring (prog_id) (
            (bpfstat_program_memory_bytes unless bpfstat_program_memory_bytes offset 1h)
            or changes(bpfstat_program_newest_id[1h]) > 0
          )
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: A BPF program costs more per run since it was reloaded.
          description: >-
            A run of {{ $labels.prog_name }} on {{ $labels.instance }} takes
            {{ $value | printf "%.2f" }} times as long as before the program was reloaded.

      # The excluded reasons are temporary, or have no remedy.
      - alert: BpfstatProgramUnprobed
        expr: |
          count without (prog_id, prog_name, prog_type) (
            bpfstat_program_unprobed{reason!~"pending|owner_gone|tail_called"}
          )
        for: 15m
        labels:
          severity: info
        annotations:
          summary: Selected BPF programs have no probe.
          description: >-
            Selected programs without a probe on {{ $labels.instance }}: {{ $value }}, for the
            reason {{ $labels.reason }}. Fix the cause, or --exclude them.

      # Low coverage of many runs is the budget's intended effect, and still a good estimate.
      - alert: BpfstatCoverageLow
        expr: |
          avg_over_time(bpfstat_program_coverage_ratio[5m]) < 0.1
          and avg_over_time(bpfstat_program_coverage_ratio[5m])
            * ignoring (event) group_left () (increase(bpfstat_program_runs_total[5m]) >= 100)
            < 10000
        for: 30m
        labels:
          severity: info
        annotations:
          summary: A BPF program's estimate is based on few of its runs.
          description: >-
            Only {{ $value | humanizePercentage }} of the runs of {{ $labels.prog_name }} on
            {{ $labels.instance }} are measured for {{ $labels.event }}. Raise --budget, or count
            fewer events.

      # A full LRU map is normal, and ring buffers have an alert of their own.
      - alert: BpfstatMapNearlyFull
        expr: bpfstat_map_fill_ratio{map_type!~"lru_.*|.*ringbuf"} > 0.9
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A BPF map is nearly full.
          description: >-
            The map {{ $labels.map_name }} on {{ $labels.instance }} is
            {{ $value | humanizePercentage }} full, and a full map rejects new entries.
            `bpfstat maps` shows its owner.

      # The last condition excludes a map that was filled once, and has stopped growing.
      - alert: BpfstatMapFillingUp
        expr: |
          bpfstat_map_fill_ratio{map_type!~"lru_.*|.*ringbuf"} > 0.5 <= 0.9
          and predict_linear(bpfstat_map_fill_ratio[1h], 4 * 3600) > 1
          and predict_linear(bpfstat_map_fill_ratio[15m], 4 * 3600) > 1
        for: 20m
        labels:
          severity: warning
        annotations:
          summary: A BPF map will be full within four hours.
          description: >-
            The map {{ $labels.map_name }} on {{ $labels.instance }} is
            {{ $value | humanizePercentage }} full, and at its present rate will be full within
            four hours.

      - alert: BpfstatRingBufferFull
        expr: bpfstat_map_fill_ratio{map_type=~".*ringbuf"} > 0.9
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A BPF ring buffer stays full.
          description: >-
            The ring buffer {{ $labels.map_name }} on {{ $labels.instance }} stays
            {{ $value | humanizePercentage }} full, so new records are likely to be dropped. Its
            reader has stopped or is too slow.

      - alert: BpfstatStalled
        expr: bpfstat_collection_age_seconds > 60
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: bpfstat answers scrapes but has stopped collecting.
          description: >-
            The metrics from {{ $labels.instance }} are {{ $value | humanizeDuration }} old.
            Read the daemon's log, and restart it.

      # Matches any target that recently served bpfstat's metrics, regardless of its job name.
      - alert: BpfstatDown
        expr: up == 0 and ignoring (version) last_over_time(bpfstat_build_info[1d])
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: bpfstat cannot be scraped.
          description: Prometheus gets no answer from bpfstat on {{ $labels.instance }}.

      - alert: BpfstatConfigReloadFailed
        expr: bpfstat_config_last_reload_successful == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: bpfstat has rejected its new configuration.
          description: >-
            bpfstat on {{ $labels.instance }} runs on its old settings, and would fail to restart.
            `bpfstat serve --check-config` reports the error.
