# Recording rules. docs/monitoring.md describes them.
#
# Each drops prog_id, so it gives the same series with either --group-by, and keeps the target's
# labels. A ratio is recorded only while it is based on at least 100 observations.
groups:
  - name: bpfstat.rules
    rules:
      - record: program:bpfstat_cpu_seconds:rate5m
        expr: sum without (prog_id) (rate(bpfstat_program_cpu_seconds_total[5m]))

      - record: program:bpfstat_cpu_share:rate5m
        expr: |
          program:bpfstat_cpu_seconds:rate5m
            / ignoring (prog_name, prog_type) group_left bpfstat_online_cpus

      - record: hook:bpfstat_cpu_seconds:rate5m
        expr: rate(bpfstat_hook_cpu_seconds_total[5m])

      # Programs plus hooks. Either series may be absent on a host.
      - record: instance:bpfstat_cpu_share:rate5m
        expr: |
          sum without (prog_name, prog_type, hook) (
            program:bpfstat_cpu_seconds:rate5m or hook:bpfstat_cpu_seconds:rate5m
          ) / bpfstat_online_cpus

      - record: owner:bpfstat_cpu_seconds:rate5m
        expr: sum without (part) (rate(bpfstat_owner_cpu_seconds_total[5m]))

      - record: cgroup:bpfstat_cpu_seconds:rate5m
        expr: sum without (owner) (rate(bpfstat_cgroup_cpu_seconds_total[5m]))

      - record: instance:bpfstat_overhead_share:rate5m
        expr: sum without (method) (rate(bpfstat_overhead_seconds_total[5m])) / bpfstat_online_cpus

      - record: program:bpfstat_runs:rate5m
        expr: sum without (prog_id) (rate(bpfstat_program_runs_total[5m]))

      - record: program_method:bpfstat_observations:increase5m
        expr: sum without (prog_id) (increase(bpfstat_program_observations_total[5m]))

      - record: program:bpfstat_run_seconds:mean5m
        expr: |
          sum without (prog_id) (rate(bpfstat_program_run_seconds_total[5m]))
            / (program:bpfstat_runs:rate5m > 0)
          and sum without (method) (
            program_method:bpfstat_observations:increase5m{method=~"probe|kernel"}
          ) >= 100
          unless
            count without (prog_id) (bpfstat_program_below_resolution)
              == count without (prog_id) (bpfstat_program_runs_total)

      - record: program_event:bpfstat_events_per_run:mean5m
        expr: |
          sum without (prog_id) (rate(bpfstat_program_events_total[5m]))
            / (sum without (prog_id) (rate(bpfstat_program_event_runs_total[5m])) > 0)
          and ignoring (event, method)
            program_method:bpfstat_observations:increase5m{method="probe"} >= 100

      # From a probe, tail calls included, or else the program's own from samples.
      - record: program:bpfstat_ipc:mean5m
        expr: |
          program_event:bpfstat_events_per_run:mean5m{event="instructions"}
            / ignoring (event) (program_event:bpfstat_events_per_run:mean5m{event="cycles"} > 0)
          or (
            sum without (prog_id, event) (
              rate(bpfstat_program_self_events_total{event="instructions"}[5m])
            ) / (
              sum without (prog_id, event) (
                rate(bpfstat_program_self_events_total{event="cycles"}[5m])
              ) > 0
            )
            and ignoring (method)
              program_method:bpfstat_observations:increase5m{method="sample"} >= 100
          )

      - record: program:bpfstat_run_duration_seconds:quantile5m
        labels:
          quantile: "0.5"
        expr: |
          histogram_quantile(
            0.5, sum without (prog_id) (rate(bpfstat_program_run_duration_seconds_bucket[5m]))
          )
          and ignoring (method)
            program_method:bpfstat_observations:increase5m{method="probe"} >= 100

      - record: program:bpfstat_run_duration_seconds:quantile5m
        labels:
          quantile: "0.9"
        expr: |
          histogram_quantile(
            0.9, sum without (prog_id) (rate(bpfstat_program_run_duration_seconds_bucket[5m]))
          )
          and ignoring (method)
            program_method:bpfstat_observations:increase5m{method="probe"} >= 100

      - record: program:bpfstat_run_duration_seconds:quantile5m
        labels:
          quantile: "0.99"
        expr: |
          histogram_quantile(
            0.99, sum without (prog_id) (rate(bpfstat_program_run_duration_seconds_bucket[5m]))
          )
          and ignoring (method)
            program_method:bpfstat_observations:increase5m{method="probe"} >= 100
