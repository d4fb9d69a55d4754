# For `promtool test rules`. Every alert fires for the server `ill`, and none for `well`.
rule_files: [../../examples/monitoring/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="ostia",instance="well"}', values: 1x70 }
      - { series: 'up{job="ostia",instance="ill"}', values: 0x70 }
      - { series: 'ostia_ready{instance="well"}', values: 1x70 }
      - { series: 'ostia_ready{instance="ill"}', values: 0x70 }
      - { series: 'ostia_refusals_total{cause="no_memory",instance="well"}', values: 5x70 }
      - { series: 'ostia_refusals_total{cause="no_memory",instance="ill"}', values: 0+1x70 }
      - { series: 'ostia_refusals_total{cause="connection_limit",instance="well"}', values: 5x70 }
      - { series: 'ostia_refusals_total{cause="connection_limit",instance="ill"}', values: 0+1x70 }
      - { series: 'ostia_connections{loop="0",instance="well"}', values: 40x70 }
      - { series: 'ostia_connections{loop="0",instance="ill"}', values: 50x70 }
      - { series: 'ostia_connections{loop="1",instance="well"}', values: 45x70 }
      - { series: 'ostia_connections{loop="1",instance="ill"}', values: 45x70 }
      - { series: 'ostia_connections_limit{instance="well"}', values: 100x70 }
      - { series: 'ostia_connections_limit{instance="ill"}', values: 100x70 }
      - { series: 'ostia_errors_total{protocol="resp",kind="OOM",instance="well"}', values: 0+5x70 }
      - { series: 'ostia_errors_total{protocol="resp",kind="OOM",instance="ill"}', values: 0+20x70 }
      - { series: 'ostia_commands_total{protocol="resp",instance="well"}', values: 0+1000x70 }
      - { series: 'ostia_commands_total{protocol="resp",instance="ill"}', values: 0+1000x70 }
      - { series: 'ostia_unsupported_commands_total{command="zadd",instance="well"}', values: 1x70 }
      - { series: 'ostia_unsupported_commands_total{command="zadd",instance="ill"}', values: _x60 1x10 }
      - { series: 'ostia_slow_requests_total{instance="well"}', values: 0+30x70 }
      - { series: 'ostia_slow_requests_total{instance="ill"}', values: 0+90x70 }
      - { series: 'ostia_loop_busy_seconds_total{loop="0",instance="well"}', values: 0+30x70 }
      - { series: 'ostia_loop_busy_seconds_total{loop="0",instance="ill"}', values: 0+58x70 }
      - { series: 'ostia_last_save_failed{instance="well"}', values: 1 0x70 }
      - { series: 'ostia_last_save_failed{instance="ill"}', values: 0 1x70 }
      - { series: 'ostia_hit_ratio{memory="1",instance="well"}', values: 0.8x70 }
      - { series: 'ostia_hit_ratio{memory="1",instance="ill"}', values: 0.6x70 }
      - { series: 'ostia_hit_ratio{memory="2",instance="well"}', values: 0.85x70 }
      - { series: 'ostia_hit_ratio{memory="2",instance="ill"}', values: 0.85x70 }
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 65m
        exp_samples:
          - { labels: '{alertname="OstiaDown",instance="ill"}', value: 1 }
          - { labels: '{alertname="OstiaNotReady",instance="ill"}', value: 1 }
          - { labels: '{alertname="OstiaRefusesWrites",instance="ill"}', value: 1 }
          - { labels: '{alertname="OstiaTurnsClientsAway",instance="ill"}', value: 1 }
          - { labels: '{alertname="OstiaNearConnectionLimit",instance="ill"}', value: 1 }
          - { labels: '{alertname="OstiaManyErrors",instance="ill"}', value: 1 }
          - { labels: '{alertname="OstiaUnsupportedCommand",instance="ill"}', value: 1 }
          - { labels: '{alertname="OstiaSlowRequests",instance="ill"}', value: 1 }
          - { labels: '{alertname="OstiaLoopSaturated",instance="ill"}', value: 1 }
          - { labels: '{alertname="OstiaSaveFailing",instance="ill"}', value: 1 }
          - { labels: '{alertname="OstiaWouldGainFromMemory",instance="ill"}', value: 1 }
