# Prometheus alert rules. Scrape /metrics on every node's own port, in jobs whose names start with "shardwright".
groups:
  - name: shardwright
    rules:
      - alert: ShardwrightNodeDown
        expr: up{job=~"shardwright.*"} == 0
        for: 2m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} does not answer. Start it, or replace it." }
      - alert: ShardwrightNoLeader
        expr: shardwright_raft_has_leader == 0
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} reaches no leader. Run `shardwright check`." }
      - alert: ShardwrightMemberUnreachable
        expr: shardwright_raft_unreachable_members > 0
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "The leader {{ $labels.instance }} cannot reach a member. Run `shardwright member list`." }
      - alert: ShardwrightFrequentElections
        expr: changes(shardwright_raft_term[15m]) > 5
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} keeps seeing elections. Check its network, or raise --heartbeat." }
      - alert: ShardwrightSlowDisk
        expr: histogram_quantile(0.99, rate(shardwright_raft_fsync_seconds_bucket[5m])) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "An fsync on {{ $labels.instance }} can outlast a heartbeat. Give it a faster disk." }
      - alert: ShardwrightDiskNearlyFull
        expr: shardwright_disk_nearly_full == 1
        labels: { severity: critical }
        annotations: { summary: "The disk of {{ $labels.instance }} is nearly full, so its cluster takes only reads and deletes." }
      - alert: ShardwrightMergesBehind
        expr: rate(shardwright_disk_delayed_entries_total[5m]) > 0
        for: 15m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} slows its writers, because its merges are behind. Give it a faster disk." }
      - alert: ShardwrightShardsUnserved
        expr: shardwright_unserved_shards > 0 or shardwright_groups_down > 0
        for: 2m
        labels: { severity: critical }
        annotations: { summary: "Shards are not served. Run `shardwright status --map {{ $labels.map }}`." }
      - alert: ShardwrightHandoffStuck
        # A prepare copies data and a drop deletes it, so they may take long.
        expr: shardwright_handoff_oldest_seconds{step=~"release|acquire"} > 120 or shardwright_handoff_oldest_seconds > 7200
        labels: { severity: warning }
        annotations: { summary: "A {{ $labels.step }} is not finishing. Run `shardwright status --map {{ $labels.map }}`." }
      - alert: ShardwrightLeasesExpiring
        expr: increase(shardwright_lease_expiries_total[15m]) > 5
        labels: { severity: warning }
        annotations: { summary: "Workers keep losing their leases. Run `shardwright history` on their map." }
      - alert: ShardwrightOverloaded
        expr: rate(shardwright_requests_total{code="overloaded"}[5m]) > 0
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} is refusing {{ $labels.method }} requests." }
      - alert: ShardwrightUpgradeNotFinished
        expr: shardwright_feature_level < shardwright_max_feature_level
        for: 7d
        labels: { severity: info }
        annotations: { summary: "{{ $labels.instance }} runs a release whose features are off. Run `shardwright upgrade status`." }
      - alert: ShardwrightNodeStuck
        expr: shardwright_healthy == 0
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} is not making progress. Its /healthz says why." }
      - alert: ShardwrightClockSkew
        expr: abs(shardwright_clock_skew_seconds) > 2
        for: 2m
        labels: { severity: warning }
        annotations: { summary: "The clock of {{ $labels.instance }} differs from its cluster's. Put it right before another goes wrong." }
      - alert: ShardwrightTimeAhead
        expr: shardwright_time_ahead_seconds > 60
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "Time stands still in the cluster of {{ $labels.instance }}. Run `shardwright check`." }
      - alert: ShardwrightGroupRolledBack
        expr: shardwright_store_rolled_back == 1
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} has an older copy of its data, and serves nothing. Run `shardwright status`." }
      - alert: ShardwrightCertificateExpiring
        expr: shardwright_tls_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        labels: { severity: warning }
        annotations: { summary: "The certificate of {{ $labels.instance }} expires within a week. Replace its files." }
      - alert: ShardwrightReloadFailing
        expr: shardwright_reloads_failing > 0
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} has a problem with its certificate, tokens or secrets. Run `shardwright check`." }
      - alert: ShardwrightLogLinesLost
        expr: increase(shardwright_log_lines_lost_total[15m]) > 0
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} cannot write its log." }
      - alert: ShardwrightConnectionsRefused
        expr: rate(shardwright_connections_refused_total[5m]) > 0
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} is refusing clients. Raise --max-connections, or its limit on open files." }
      - alert: ShardwrightMapUnhealthy
        expr: shardwright_map_healthy == 0
        for: 2m
        labels: { severity: critical }
        annotations: { summary: "Map {{ $labels.map }} is not healthy. Run `shardwright status --map {{ $labels.map }}`." }
      - alert: ShardwrightShardsParked
        expr: shardwright_parked_shards > 0
        labels: { severity: critical }
        annotations: { summary: "Shards of {{ $labels.map }} failed everywhere. Mend the cause, then run `shardwright retry`." }
      - alert: ShardwrightWorkerFlapping
        expr: max_over_time(shardwright_damped_groups[10m]) > 0
        labels: { severity: warning }
        annotations: { summary: "A worker keeps dying. Run `shardwright status --map {{ $labels.map }}`." }
      - alert: ShardwrightCopiesShort
        expr: shardwright_short_shards > 0 or shardwright_one_zone_shards > 0
        for: 30m
        labels: { severity: warning }
        annotations: { summary: "Shards of {{ $labels.map }} have too few ready copies, or all of them in one zone." }
      - alert: ShardwrightReplicasDiffer
        expr: shardwright_replicas_differ == 1
        labels: { severity: critical }
        annotations: { summary: "The replicas that {{ $labels.instance }} compared differ, and no majority agrees." }
      - alert: ShardwrightArchiveFailing
        expr: shardwright_archive_failing == 1
        for: 2m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} cannot archive, so its newest writes have no backup. Run `shardwright check`." }
      - alert: ShardwrightArchiveGap
        expr: shardwright_archive_gaps > 0
        labels: { severity: warning }
        annotations: { summary: "The archive of {{ $labels.instance }} has a gap. Run `shardwright archive list`." }
      - alert: ShardwrightBackupTooOld
        # For the chart's nightly job, from kube-state-metrics. One that has never succeeded counts from its creation.
        expr: |
          time() - max by (namespace, cronjob) (
            kube_cronjob_status_last_successful_time{cronjob=~".*-backup"} or kube_cronjob_created{cronjob=~".*-backup"}
          ) > 36 * 3600
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.cronjob }} has written no backup for 36 hours. See the log of its last job." }
