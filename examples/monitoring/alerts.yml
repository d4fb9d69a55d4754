# Alert rules for Prometheus. They expect a scrape job named `ostia`; see docs/monitoring.md.
groups:
  - name: ostia
    rules:
      - alert: OstiaDown
        expr: up{job="ostia"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer"

      - alert: OstiaNotReady
        expr: ostia_ready == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has been loading or stopping for ten minutes"

      - alert: OstiaRefusesWrites
        expr: increase(ostia_refusals_total{cause="no_memory"}[5m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} is full and refuses writes. Raise -m, or run it without -M"

      - alert: OstiaTurnsClientsAway
        expr: increase(ostia_refusals_total{cause=~"connection_limit|connection_memory"}[5m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} turns clients away ({{ $labels.cause }}). Raise -c or --connection-memory"

      - alert: OstiaNearConnectionLimit
        expr: sum without (loop) (ostia_connections) / ostia_connections_limit > 0.9
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has over 90% of the connections that -c allows"

      - alert: OstiaManyErrors
        expr: >-
          sum without (protocol, kind) (rate(ostia_errors_total[5m]))
          / sum without (protocol) (rate(ostia_commands_total[5m])) > 0.01
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} answers over 1% of requests with errors. `ostia top` shows which"

      # A name's series begins with its first request, which increase() does not see.
      # redis-py tries CLIENT MAINT_NOTIFICATIONS as it connects, and does without it.
      - alert: OstiaUnsupportedCommand
        expr: >-
          increase(ostia_unsupported_commands_total{command!~"other|client.maint_notifications"}[15m]) > 0
          or (ostia_unsupported_commands_total{command!~"other|client.maint_notifications"}
          unless ostia_unsupported_commands_total offset 15m)
        labels: { severity: warning }
        annotations:
          summary: "A client of {{ $labels.instance }} sends {{ $labels.command }}, which ostia lacks"

      - alert: OstiaSlowRequests
        expr: rate(ostia_slow_requests_total[5m]) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has a slow request every second. `ostia top` shows which"

      - alert: OstiaLoopSaturated
        expr: max without (loop) (rate(ostia_loop_busy_seconds_total[5m])) > 0.9
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "A loop of {{ $labels.instance }} is busy over 90% of the time, so requests queue"

      - alert: OstiaSaveFailing
        expr: ostia_last_save_failed == 1
        labels: { severity: warning }
        annotations:
          summary: "The latest save of {{ $labels.instance }} failed. Its log says why"

      - alert: OstiaWouldGainFromMemory
        expr: ostia_hit_ratio{memory="2"} - ignoring (memory) ostia_hit_ratio{memory="1"} > 0.1
        for: 1h
        labels: { severity: info }
        annotations:
          summary: "Twice the memory would raise the hit ratio of {{ $labels.instance }} by over ten points"
