# Prometheus alert rules. docs/metrics.md says what to do about each.
groups:
  - name: thinkproxy
    rules:
      - alert: ThinkproxyBackendDown
        expr: min by (backend) (thinkproxy_backend_up >= 0) == 0
        for: 2m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.backend }} does not answer." }
      - alert: ThinkproxyBackendEjected
        expr: max by (backend) (thinkproxy_backend_ejected) == 1
        for: 2m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.backend }} fails or hangs on requests that other backends serve." }
      - alert: ThinkproxyErrors
        # By error code, not by status: a stream that fails has a 200.
        expr: >-
          sum(rate(thinkproxy_requests_total{error!~"|client_left|stream_.*", status=~"200|5.."}[5m]))
          / sum(rate(thinkproxy_requests_total[5m])) > 0.02
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "More than 2% of requests fail." }
      - alert: ThinkproxyFull
        expr: sum(rate(thinkproxy_requests_total{error=~"too_many_.*"}[5m])) > 0
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "Requests are refused at a limit." }
      - alert: ThinkproxyMemoryFull
        # Large requests are refused from 87.5% on. The gauges add up the workers, so refusals show a single full one.
        expr: >-
          sum by (instance) (thinkproxy_memory_held_bytes) / sum by (instance) (thinkproxy_memory_budget_bytes) > 0.8
          or sum by (instance) (rate(thinkproxy_requests_total{error="memory_full"}[5m])) > 0
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} is near its memory budget, or refuses requests for it." }
      - alert: ThinkproxyLogLinesDropped
        expr: sum by (instance) (increase(thinkproxy_log_lines_dropped_total[10m])) > 0
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} drops log lines." }
      - alert: ThinkproxyRedisDown
        expr: min by (instance) (thinkproxy_store_up) == 0
        for: 2m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} is serving without stored state." }
      - alert: ThinkproxyNoAnswers
        expr: >-
          sum by (model) (rate(thinkproxy_unanswered_total[15m]))
          / sum by (model) (rate(thinkproxy_choices_total[15m])) > 0.05
        for: 15m
        labels: { severity: warning }
        annotations: { summary: "More than 5% of replies from {{ $labels.model }} have no answer." }
