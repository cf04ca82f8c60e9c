# promtool test rules alerts.test.yml
# Each alert is quiet while all is well, and fires once its fault has lasted.
rule_files:
  - alerts.yml

tests:
  - interval: 1m
    input_series:
      - series: up{job="tidewall-coordinator"}
        values: 1x10 0x20
    alert_rule_test:
      - { alertname: TidewallCoordinatorDown, eval_time: 10m }
      - alertname: TidewallCoordinatorDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: "The coordinator does not answer, or Prometheus's token has expired. Traffic flows, but nothing fails over."

  - interval: 1m
    input_series:
      - series: tidewall_coordinator_up{coordinator="a"}
        values: 1x10 0x20
    alert_rule_test:
      - { alertname: TidewallStandbyDown, eval_time: 10m }
      - alertname: TidewallStandbyDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, coordinator: a }
            exp_annotations:
              summary: "The coordinator a is down, or cannot reach etcd."

  - interval: 1m
    input_series:
      - series: up{job="tidewall-agent",instance="a"}
        values: 0x30
      - series: up{job="tidewall-coordinator"}
        values: 0x10 1x20
    alert_rule_test:
      - { alertname: TidewallAgentDown, eval_time: 10m }
      - alertname: TidewallAgentDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, job: tidewall-agent, instance: a }
            exp_annotations:
              summary: "The agent of a does not answer."

  - interval: 1m
    input_series:
      - series: tidewall_node_lost{node="a"}
        values: 0x10 1x20
    alert_rule_test:
      - { alertname: TidewallNodeLost, eval_time: 10m }
      - alertname: TidewallNodeLost
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, node: a }
            exp_annotations:
              summary: "a is lost."

  - interval: 1m
    input_series:
      - series: tidewall_brake_engaged
        values: 0x10 1x20
    alert_rule_test:
      - { alertname: TidewallBrakeEngaged, eval_time: 10m }
      - alertname: TidewallBrakeEngaged
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: "The brake holds all automatic moves. See `tidewall status`."

  - interval: 1m
    input_series:
      - series: tidewall_store_failing
        values: 0x10 1x20
    alert_rule_test:
      - { alertname: TidewallStoreFailing, eval_time: 10m }
      - alertname: TidewallStoreFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: "The coordinator cannot store changes."

  - interval: 1m
    input_series:
      - series: tidewall_disk_free_bytes{instance="a"}
        values: 2000000000x10 1000000000x20
    alert_rule_test:
      - { alertname: TidewallDiskLow, eval_time: 10m }
      - alertname: TidewallDiskLow
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations:
              summary: "a has under 1 GiB free for its state."

  - interval: 1m
    input_series:
      - series: tidewall_service_replicas{service="web",state="serving"}
        values: 1x10 0x20
      - series: tidewall_service_replicas_wanted{service="web"}
        values: 2x30
      - series: tidewall_service_replicas{service="off",state="serving"}
        values: 0x30
      - series: tidewall_service_replicas_wanted{service="off"}
        values: 0x30
    alert_rule_test:
      - { alertname: TidewallServiceDown, eval_time: 10m }
      - alertname: TidewallServiceDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: critical, service: web }
            exp_annotations:
              summary: "No replica of web serves."

  - interval: 1m
    input_series:
      - series: tidewall_service_replicas{service="web",state="serving"}
        values: 2x10 1x20
      - series: tidewall_service_replicas{service="web",state="failed"}
        values: 0x10 1x20
      - series: tidewall_service_replicas_wanted{service="web"}
        values: 2x30
    alert_rule_test:
      - { alertname: TidewallServiceShort, eval_time: 10m }
      - alertname: TidewallServiceShort
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, service: web }
            exp_annotations:
              summary: "web has fewer replicas than it should."

  - interval: 1m
    input_series:
      - series: tidewall_replica_failures_total{service="web"}
        values: 0x5 1x5 2+1x20
    alert_rule_test:
      - { alertname: TidewallReplicasCrashing, eval_time: 10m }
      - alertname: TidewallReplicasCrashing
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, service: web }
            exp_annotations:
              summary: "Replicas of web keep failing."

  - interval: 1m
    input_series:
      - series: tidewall_drains_expired_total{service="web"}
        values: 0x10 1x20
    alert_rule_test:
      - { alertname: TidewallDrainExpired, eval_time: 10m }
      - alertname: TidewallDrainExpired
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: info, service: web }
            exp_annotations:
              summary: "Requests to web outlived its `drain` time, and were cut."

  - interval: 1m
    input_series:
      - series: tidewall_last_failed_operation_timestamp_seconds
        values: 0x10 650x20
    alert_rule_test:
      - { alertname: TidewallOperationFailed, eval_time: 10m }
      - alertname: TidewallOperationFailed
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: info }
            exp_annotations:
              summary: "An operation has failed or was aborted. See `tidewall op ls`."

  - interval: 1m
    input_series:
      - series: tidewall_proxy_up{instance="a"}
        values: 1x10 0x20
    alert_rule_test:
      - { alertname: TidewallProxyDown, eval_time: 10m }
      - alertname: TidewallProxyDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a }
            exp_annotations:
              summary: "HAProxy is not running on a."

  - interval: 1m
    input_series:
      - series: tidewall_proxy_in_sync{node="a"}
        values: 1x10 0x20
    alert_rule_test:
      - { alertname: TidewallProxyOutOfSync, eval_time: 10m }
      - alertname: TidewallProxyOutOfSync
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, node: a }
            exp_annotations:
              summary: "a does not route as it should. See `tidewall proxy diff`."

  - interval: 1m
    input_series:
      - series: haproxy_backend_http_responses_total{job="tidewall-haproxy",proxy="svc.web",code="5xx"}
        values: 0+1x10 30+20x20
      - series: haproxy_backend_http_responses_total{job="tidewall-haproxy",proxy="svc.web",code="2xx"}
        values: 0+100x31
    alert_rule_test:
      - { alertname: TidewallServerErrors, eval_time: 10m }
      - alertname: TidewallServerErrors
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: critical, proxy: svc.web }
            exp_annotations:
              summary: "Over 5% of the answers of svc.web are server errors."

  - interval: 1m
    input_series:
      - series: tidewall_site_certificate_expiry_timestamp_seconds{host="a.test"}
        values: 1210500x30
    alert_rule_test:
      - { alertname: TidewallCertificateExpiring, eval_time: 10m }
      - alertname: TidewallCertificateExpiring
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, host: a.test }
            exp_annotations:
              summary: "The certificate of a.test expires within 14 days."

  - interval: 1m
    input_series:
      - series: tidewall_node_manual{node="a"}
        values: 0x10 1x20
    alert_rule_test:
      - { alertname: TidewallLeftByHand, eval_time: 10m }
      - alertname: TidewallLeftByHand
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, node: a }
            exp_annotations:
              summary: "a is in manual mode. Hand it back with `tidewall node resume`."

  - interval: 1m
    input_series:
      - series: tidewall_frozen
        values: 0x10 1x300
    alert_rule_test:
      - { alertname: TidewallFrozen, eval_time: 10m }
      - alertname: TidewallFrozen
        eval_time: 5h
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: "Automatic change is still frozen."

  - interval: 1m
    input_series:
      - series: tidewall_holding
        values: 0x10 1x20
    alert_rule_test:
      - { alertname: TidewallHolding, eval_time: 10m }
      - alertname: TidewallHolding
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: "The coordinator holds, and gives no orders. See `tidewall resume --dry-run`."

  - interval: 5m
    input_series:
      - series: tidewall_volume_last_backup_timestamp_seconds{volume="db/1/data"}
        values: 0x286 stale _ 0x30
      - series: tidewall_volume_last_backup_timestamp_seconds{volume="new/1/data"}
        values: _x200 0x120
      - series: tidewall_volume_last_backup_timestamp_seconds{volume="saved/1/data"}
        values: 0x200 60000x120
    alert_rule_test:
      - { alertname: TidewallVolumeNotBackedUp, eval_time: 23h }
      - alertname: TidewallVolumeNotBackedUp
        eval_time: 26h
        exp_alerts:
          - exp_labels: { severity: warning, volume: db/1/data }
            exp_annotations:
              summary: "db/1/data has no backup. See `tidewall status`, or set `backup = false` if it needs none."

  # A test begins at time 0, so this backup turns 8 days old after 20 minutes.
  - interval: 1m
    input_series:
      - series: tidewall_volume_last_backup_timestamp_seconds{volume="db/1/data"}
        values: -690000x30
      - series: tidewall_volume_last_backup_timestamp_seconds{volume="new/1/data"}
        values: 0x30
      - series: tidewall_volume_last_backup_timestamp_seconds{volume="saved/1/data"}
        values: 0+60x30
    alert_rule_test:
      - { alertname: TidewallVolumeBackupOld, eval_time: 10m }
      - alertname: TidewallVolumeBackupOld
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: critical, volume: db/1/data }
            exp_annotations:
              summary: "The last good backup of db/1/data is over 8 days old."

  - interval: 1m
    input_series:
      - series: tidewall_backup_failing{subject="db/1"}
        values: 0x10 1x60
      - series: tidewall_backup_failing{subject="retried/1"}
        values: 0x10 1x31 0x30
    alert_rule_test:
      - { alertname: TidewallBackupFailing, eval_time: 40m }
      - alertname: TidewallBackupFailing
        eval_time: 1h
        exp_alerts:
          - exp_labels: { severity: warning, subject: db/1 }
            exp_annotations:
              summary: "The backups of db/1 fail, or are not pruned. See `tidewall status`."

  - interval: 5m
    input_series:
      - series: tidewall_backup_due_timestamp_seconds{subject="db/1"}
        values: 3600x100
      - series: tidewall_backup_due_timestamp_seconds{subject="coordinator"}
        values: 3600x13 90000x90
    alert_rule_test:
      - { alertname: TidewallBackupOverdue, eval_time: 6h }
      - alertname: TidewallBackupOverdue
        eval_time: 8h
        exp_alerts:
          - exp_labels: { severity: warning, subject: db/1 }
            exp_annotations:
              summary: "The backup of db/1 is over 6 hours late."

  - interval: 1m
    input_series:
      - series: tidewall_volume_missing_standbys{volume="db/1/data"}
        values: 1x90
      - series: tidewall_volume_missing_standbys{volume="new/1/data"}
        values: 1x40 0x50
    alert_rule_test:
      - { alertname: TidewallVolumeCopyMissing, eval_time: 30m }
      - alertname: TidewallVolumeCopyMissing
        eval_time: 90m
        exp_alerts:
          - exp_labels: { severity: warning, volume: db/1/data }
            exp_annotations:
              summary: "db/1/data has fewer standby copies than it should."

  - interval: 1m
    input_series:
      - series: tidewall_volume_standby_failing{volume="db/1/data",node="b"}
        values: 0x10 1x20
    alert_rule_test:
      - { alertname: TidewallVolumeCopyFailing, eval_time: 20m }
      - alertname: TidewallVolumeCopyFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, volume: db/1/data, node: b }
            exp_annotations:
              summary: "The standby of db/1/data on b gets no new copy. See `tidewall status`."

  - interval: 1m
    input_series:
      - series: tidewall_volume_standby_timestamp_seconds{volume="db/1/data",node="b"}
        values: 0+60x10 600x80
      - series: tidewall_volume_standby_timestamp_seconds{volume="db/1/data",node="fresh"}
        values: 0+60x90
      - series: tidewall_volume_standby_timestamp_seconds{volume="db/1/data",node="new"}
        values: 0x90
    alert_rule_test:
      - { alertname: TidewallVolumeCopyOld, eval_time: 1h }
      - alertname: TidewallVolumeCopyOld
        eval_time: 90m
        exp_alerts:
          - exp_labels: { severity: warning, volume: db/1/data, node: b }
            exp_annotations:
              summary: "The standby copy of db/1/data on b is over an hour old."
