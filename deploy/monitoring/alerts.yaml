# Prometheus alert rules: list this file under `rule_files`. The thresholds suit interactive traffic.
groups:
  - name: slotline
    rules:
      # A target is known to be Slotline by what it has exported, so the job may have any name.
      - alert: SlotlineDown
        expr: up == 0 and on (job, instance) last_over_time(slotline_requests_running[1d])
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."
          description: If its process has exited, the last lines of its log give the cause.

      - alert: SlotlineRequestsFail
        expr: >-
          sum by (job, instance) (rate(slotline_outcomes_total{outcome="internal"}[5m]))
          / sum by (job, instance) (rate(slotline_outcomes_total[5m])) > 0.01
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} fails {{ $value | humanizePercentage }} of its requests."
          description: The server's log has each error. Callers see only INTERNAL, or HTTP 500.

      - alert: SlotlineRefusesRequests
        expr: >-
          sum by (job, instance) (rate(slotline_outcomes_total{outcome="resource_exhausted"}[5m]))
          / sum by (job, instance) (rate(slotline_outcomes_total[5m])) > 0.01
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} refuses {{ $value | humanizePercentage }} of its requests."
          description: Its queue is full, or callers pass a limit. Add a replica, or send less.

      - alert: SlotlineQueueIsSlow
        expr: >-
          histogram_quantile(0.9, sum by (job, instance, le) (rate(slotline_queue_duration_seconds_bucket[5m])))
          > 10
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "On {{ $labels.instance }}, one request in ten waits over {{ $value | humanizeDuration }} to start."
          description: Add a replica, or see "Requests wait" in docs/tuning.md.

      - alert: SlotlinePreemptsRequests
        expr: >-
          sum by (job, instance) (rate(slotline_preemptions_total[5m]))
          / sum by (job, instance) (rate(slotline_outcomes_total[5m])) > 0.1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} often takes a request's KV slots, and computes it again later."
          description: Its KV pool is too small for this load. See "Requests wait" in docs/tuning.md.

      - alert: SlotlineLosesLogLines
        expr: increase(slotline_log_lost_lines_total[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} drops lines of its log."
          description: Whatever reads its standard error has stopped, or is too slow.
