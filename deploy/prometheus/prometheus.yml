# A complete configuration for one host: prometheus --config.file deploy/prometheus/prometheus.yml
global:
  scrape_interval: 15s
  evaluation_interval: 1m

rule_files:
  - rules.yml
  - alerts.yml

scrape_configs:
  - job_name: bpfstat
    static_configs:
      - targets: ["127.0.0.1:10435"]
