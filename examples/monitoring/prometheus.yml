# Scrapes a whole fleet. Put the coordinator's address in `url`, and beside this file:
#   tidewall.token    from `tidewall token create --role read --name prometheus --valid-for 365d`
#   tidewall-ca.pem   a copy of the coordinator's ca.pem
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: tidewall
    authorization: &token
      type: Bearer
      credentials_file: tidewall.token
    tls_config: &ca
      ca_file: tidewall-ca.pem
    params:
      # Without this, HAProxy also gives series for each replica, and those change with each deploy.
      scope: ["global,frontend,backend"]
    http_sd_configs:
      - url: https://10.0.0.1:7400/v1/targets
        refresh_interval: 30s
        authorization: *token
        tls_config: *ca
