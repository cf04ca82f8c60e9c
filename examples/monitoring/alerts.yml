groups:
  - name: tidewall
    rules:
      - alert: TidewallCoordinatorDown
        expr: absent(up{job="tidewall-coordinator"} == 1)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "The coordinator does not answer, or Prometheus's token has expired. Traffic flows, but nothing fails over."

      - alert: TidewallStandbyDown
        expr: tidewall_coordinator_up == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The coordinator {{ $labels.coordinator }} is down, or cannot reach etcd."

      - alert: TidewallAgentDown
        expr: up{job="tidewall-agent"} == 0 and on () up{job="tidewall-coordinator"} == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The agent of {{ $labels.instance }} does not answer."

      - alert: TidewallNodeLost
        expr: tidewall_node_lost == 1
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.node }} is lost."

      - alert: TidewallBrakeEngaged
        expr: tidewall_brake_engaged == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "The brake holds all automatic moves. See `tidewall status`."

      - alert: TidewallHolding
        expr: tidewall_holding == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "The coordinator holds, and gives no orders. See `tidewall resume --dry-run`."

      - alert: TidewallStoreFailing
        expr: tidewall_store_failing == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The coordinator cannot store changes."

      - alert: TidewallDiskLow
        expr: tidewall_disk_free_bytes < 1024 * 1024 * 1024
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has under 1 GiB free for its state."

      - alert: TidewallServiceDown
        expr: >-
          sum without (state) (tidewall_service_replicas{state="serving"}) == 0
          and tidewall_service_replicas_wanted > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "No replica of {{ $labels.service }} serves."

      - alert: TidewallServiceShort
        expr: >-
          sum without (state) (tidewall_service_replicas{state="serving"}) < tidewall_service_replicas_wanted
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.service }} has fewer replicas than it should."

      - alert: TidewallReplicasCrashing
        expr: increase(tidewall_replica_failures_total[15m]) > 3
        labels: { severity: warning }
        annotations:
          summary: "Replicas of {{ $labels.service }} keep failing."

      - alert: TidewallDrainExpired
        expr: increase(tidewall_drains_expired_total[30m]) > 0
        labels: { severity: info }
        annotations:
          summary: "Requests to {{ $labels.service }} outlived its `drain` time, and were cut."

      - alert: TidewallOperationFailed
        expr: changes(tidewall_last_failed_operation_timestamp_seconds[30m]) > 0
        labels: { severity: info }
        annotations:
          summary: "An operation has failed or was aborted. See `tidewall op ls`."

      - alert: TidewallProxyDown
        expr: tidewall_proxy_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "HAProxy is not running on {{ $labels.instance }}."

      - alert: TidewallProxyOutOfSync
        expr: tidewall_proxy_in_sync == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.node }} does not route as it should. See `tidewall proxy diff`."

      - alert: TidewallServerErrors
        expr: >-
          sum by (proxy) (rate(haproxy_backend_http_responses_total{job="tidewall-haproxy",code="5xx"}[5m]))
          / sum by (proxy) (rate(haproxy_backend_http_responses_total{job="tidewall-haproxy"}[5m])) > 0.05
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Over 5% of the answers of {{ $labels.proxy }} are server errors."

      - alert: TidewallCertificateExpiring
        expr: tidewall_site_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        labels: { severity: warning }
        annotations:
          summary: "The certificate of {{ $labels.host }} expires within 14 days."

      - alert: TidewallLeftByHand
        expr: tidewall_node_manual == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.node }} is in manual mode. Hand it back with `tidewall node resume`."

      - alert: TidewallFrozen
        expr: tidewall_frozen == 1
        for: 4h
        labels: { severity: warning }
        annotations:
          summary: "Automatic change is still frozen."

      # A new volume has a day for its first backup. A `for` would begin again after each failed scrape.
      - alert: TidewallVolumeNotBackedUp
        expr: >-
          tidewall_volume_last_backup_timestamp_seconds == 0
          and last_over_time(tidewall_volume_last_backup_timestamp_seconds[1h] offset 25h) == 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.volume }} has no backup. See `tidewall status`, or set `backup = false` if it needs none."

      - alert: TidewallVolumeBackupOld
        expr: time() - (tidewall_volume_last_backup_timestamp_seconds != 0) > 8 * 86400
        labels: { severity: critical }
        annotations:
          summary: "The last good backup of {{ $labels.volume }} is over 8 days old."

      # By then its three retries have failed too.
      - alert: TidewallBackupFailing
        expr: tidewall_backup_failing == 1
        for: 45m
        labels: { severity: warning }
        annotations:
          summary: "The backups of {{ $labels.subject }} fail, or are not pruned. See `tidewall status`."

      - alert: TidewallBackupOverdue
        expr: time() - tidewall_backup_due_timestamp_seconds > 6 * 3600
        labels: { severity: warning }
        annotations:
          summary: "The backup of {{ $labels.subject }} is over 6 hours late."

      - alert: TidewallVolumeCopyMissing
        expr: tidewall_volume_missing_standbys > 0
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.volume }} has fewer standby copies than it should."

      - alert: TidewallVolumeCopyFailing
        expr: tidewall_volume_standby_failing == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The standby of {{ $labels.volume }} on {{ $labels.node }} gets no new copy. See `tidewall status`."

      - alert: TidewallVolumeCopyOld
        expr: time() - (tidewall_volume_standby_timestamp_seconds != 0) > 3600
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The standby copy of {{ $labels.volume }} on {{ $labels.node }} is over an hour old."
