select:
  - programs: xdp_lb
    events: [page-faults, '{cycles,instructions}']
  - cil_*
events: [cpu-migrations]
exclude: ['type:lsm', 'tag:0123456789abcdef']
filters:
  web: comm == nginx, uid != 0
functions: [vfs_read]
interval: 250
budget: 2.5
raw: true
isolated_cpus: true
group_by: name
max_programs: 700
web:
  listen_address: ['127.0.0.1:10436', '[::1]:10437']
  telemetry_path: /bpf
  config_file: web.yml
log:
  level: warn
  format: logfmt
