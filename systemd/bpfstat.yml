# bpfstat's settings. An upgrade never overwrites this file.
# Apply changes with `systemctl reload bpfstat`. The values below are the defaults.

# Every program gets runs and CPU time. Selected ones also get a probe, which counts events and
# keeps a histogram. While a program is probed, freplace cannot replace its main function.
# A selector is an id, a name, a glob, tag:HEX, type:TYPE, pinned:PATH, owner:GLOB or all.
# The first entry that matches a program applies. For example:
#   select:
#     - programs: xdp_lb
#       events: [cycles, LLC-load-misses]
#     - 'cil_*'
select: []

# Programs that never get a probe.
#exclude: []

# What probes count where an entry names no events, by perf's names.
#events: ['{cycles,instructions}']

# Up to 8 named filters. Each gets its own counters for every probed program. For example:
#   filters:
#     web: comm == nginx, uid != 0
#filters: {}

# Kernel functions whose calls get a histogram, such as vfs_read. This adds overhead to each call.
#functions: []

# Milliseconds between readings. Each scrape reads as well.
#interval: 1000

# The maximum share of any one CPU for optional measurement, in percent.
#budget: 1

# true disables the subtraction of bpfstat's own overhead.
#raw: false

# true measures on isolated and nohz_full CPUs too, which interrupts them.
#isolated_cpus: false

# true samples each program's cycles and instructions too, which uses two PMU counters.
#sample_counters: false

# name merges clones and reloads into monotonic series.
#group_by: id

# How many programs or names get their own series. The rest are summed.
#max_programs: 2000

# How many of the largest and fullest maps get their own series. With 0, no maps are read.
#max_maps: 100

# The socket through which commands measure without root, or none, and the group that may use it.
# The unit can write only under /run/bpfstat.
#socket: /run/bpfstat/bpfstat.sock
#socket_group: bpfstat

web:
  # ':10435' listens on every address. A change needs `systemctl restart bpfstat`.
  # The unit allows private addresses only: see IPAddressAllow in `systemctl cat bpfstat`.
  #listen_address: ['127.0.0.1:10435']
  # Another address for /-/healthy and /-/ready alone, without TLS or passwords.
  #health_address:
  #telemetry_path: /metrics
  #enable_pprof: false
  # A file with TLS and passwords, in the format of Prometheus's exporter-toolkit.
  #config_file:

log:
  # debug, info, warn or error
  #level: info
  # text, logfmt or json
  #format: text
