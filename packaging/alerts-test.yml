# promtool test rules packaging/alerts-test.yml
rule_files: [alerts.yml]
tests:
  - name: an election and a long copy are no cause for alarm, and a lost quorum and a stuck release are
    interval: 1m
    input_series:
      - { series: 'shardwright_raft_has_leader{instance="elected"}', values: "1 0 1x8" }
      - { series: 'shardwright_raft_has_leader{instance="cut-off"}', values: "1 0x9" }
      - { series: 'shardwright_handoff_oldest_seconds{map="kv",step="prepare"}', values: "0+60x10" }
      - { series: 'shardwright_handoff_oldest_seconds{map="kv",step="release"}', values: "0+60x10" }
    promql_expr_test:
      - expr: count by (alertname, instance, step) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - { labels: '{alertname="ShardwrightNoLeader",instance="cut-off"}', value: 1 }
          - { labels: '{alertname="ShardwrightHandoffStuck",step="release"}', value: 1 }
  - name: a clock that is wrong for a moment is no cause for alarm, and one that stays wrong is
    interval: 1m
    input_series:
      - { series: 'shardwright_clock_skew_seconds{instance="stepped"}', values: "0x3 9000 0x6" }
      - { series: 'shardwright_clock_skew_seconds{instance="behind"}', values: "-30x10" }
      - { series: 'shardwright_tls_certificate_expiry_timestamp_seconds{instance="renewed"}', values: "5000000x10" }
      - { series: 'shardwright_tls_certificate_expiry_timestamp_seconds{instance="due"}', values: "90000x10" }
      - { series: 'shardwright_log_lines_lost_total{instance="once"}', values: "7x10" }
      - { series: 'shardwright_log_lines_lost_total{instance="mute"}', values: "0+5x10" }
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - { labels: '{alertname="ShardwrightClockSkew",instance="behind"}', value: 1 }
          - { labels: '{alertname="ShardwrightCertificateExpiring",instance="due"}', value: 1 }
          - { labels: '{alertname="ShardwrightLogLinesLost",instance="mute"}', value: 1 }
  - name: a backup that has stopped or has never worked is cause for alarm, and a nightly one is not
    interval: 1m
    input_series:
      - { series: 'kube_cronjob_created{namespace="a",cronjob="never-backup"}', values: "-200000x10" }
      - { series: 'kube_cronjob_created{namespace="a",cronjob="nightly-backup"}', values: "-900000x10" }
      - { series: 'kube_cronjob_status_last_successful_time{namespace="a",cronjob="nightly-backup"}', values: "-80000x10" }
      - { series: 'kube_cronjob_status_last_successful_time{namespace="a",cronjob="stopped-backup"}', values: "-200000x10" }
    promql_expr_test:
      - expr: count by (alertname, cronjob) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - { labels: '{alertname="ShardwrightBackupTooOld",cronjob="never-backup"}', value: 1 }
          - { labels: '{alertname="ShardwrightBackupTooOld",cronjob="stopped-backup"}', value: 1 }
