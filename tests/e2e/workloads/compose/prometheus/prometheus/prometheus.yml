global:
  scrape_interval: 1s

scrape_configs:
  - job_name: release-1
    static_configs:
      - targets: ["node-exporter:9100"]
