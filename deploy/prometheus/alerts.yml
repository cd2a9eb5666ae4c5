groups:
  - name: raybootd
    rules:
      - alert: RayClusterHasNoHead
        expr: max by (cluster) (raybootd_is_head) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.cluster }} has no head; see `raybootd status`"
      - alert: RayClusterDegraded
        expr: max by (cluster) (raybootd_cluster_state{state="degraded"}) == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.cluster }} is below its minimum of nodes; see `raybootd why`"
      - alert: RayFailoverImpossible
        expr: max by (cluster) (raybootd_failover_possible == 0 and raybootd_voters > 1 unless raybootd_voters_drained > 0) == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.cluster }} could not replace its head; bring its voters back"
      - alert: RayAgentDown
        expr: max by (cluster, node) (up{component="agent"}) == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.node }} does not answer"
      - alert: RayNodeKeepsRestarting
        expr: sum by (cluster, node, process) (increase(raybootd_restarts_total[15m])) > 3
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.process }} keeps failing on {{ $labels.node }}"
      - alert: RayNodeQuarantined
        expr: max by (cluster, node, reason) (raybootd_node_quarantined) == 1
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.node }} is quarantined: {{ $labels.reason }}"
      - alert: RayJobStalled
        expr: max by (cluster) (raybootd_job_stalled) == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "nothing moves in the job on {{ $labels.cluster }}; see `raybootd stacks`"
      - alert: RayRequestUnplaceable
        expr: max by (cluster) (raybootd_unplaceable_request) == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "work on {{ $labels.cluster }} waits for what no node has; see `raybootd status`"
      - alert: RayLogsLagging
        expr: max by (cluster, node) (raybootd_log_lag_seconds) > 300
        labels: { severity: warning }
        annotations:
          summary: "the logs of {{ $labels.node }} are not reaching --log-dir"
      - alert: RayRequestsRejected
        expr: sum by (cluster, node) (rate(raybootd_rejected_requests_total{reason=~"secret|size|malformed"}[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "something without the secret keeps calling {{ $labels.node }}"
