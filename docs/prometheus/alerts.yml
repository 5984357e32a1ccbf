groups:
  - name: fair-admission
    rules:
      - alert: AdmissionShedding
        expr: |
          sum by (admission, partition) (rate(fair_admission_rejected_total{reason=~"queue_full|displaced|timed_out"}[5m]))
            > 0.05 * sum by (admission, partition) (rate(fair_admission_admitted_total[5m]))
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.partition }} turns away more than one request for every twenty that it admits"
          description: "The partition as a whole is overloaded, not only a tenant at its own cap. The status page shows who is sending."

      - alert: AdmissionLimiting
        expr: max by (admission, partition, mode) (fair_admission_limiting) == 1
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Requests in {{ $labels.partition }} have been late, and routes are limited (mode: {{ $labels.mode }})"
          description: "The status page says which routes, and which tenants hold them. In observe mode nothing is held back."

      - alert: AdmissionUrgentRequestsWait
        expr: |
          sum by (admission, partition, class) (rate(fair_admission_queue_wait_seconds_sum{class=~"interactive|system"}[5m]))
            > sum by (admission, partition, class) (rate(fair_admission_queue_wait_seconds_count{class=~"interactive|system"}[5m]))
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.class }} requests in {{ $labels.partition }} wait over a second on average"
          description: "Add capacity, or reserve slots for the class."

      - alert: AdmissionStalled
        expr: |
          sum by (instance, admission, partition) (fair_admission_queued) > 0
            and sum by (instance, admission, partition) (rate(fair_admission_admitted_total[2m])) == 0
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: "Requests wait in {{ $labels.partition }}, and none is admitted"
          description: "The ceiling is zero, or every slot is held by work that does not end."

      - alert: AdmissionCeilingLapsed
        expr: fair_admission_ceiling_lapsed == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The capacity feed has no ceiling for {{ $labels.partition }}"
          description: "The policy's fallback applies. Check whatever publishes the ceiling."

      - alert: AdmissionUnknownPartition
        expr: sum by (admission) (rate(fair_admission_unknown_partition_total[5m])) > 0
        for: 15m
        labels: { severity: info }
        annotations:
          summary: "Tickets name a partition that the policy of {{ $labels.admission }} does not declare"
          description: "They go to the default partition, or are refused."

      - alert: AdmissionFleetFallback
        expr: fair_admission_fleet_fallback == 1
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has no lease from the fleet for {{ $labels.partition }}"
          description: "It runs on its fallback, and caps and rates count in it alone. Its log names the cause."
