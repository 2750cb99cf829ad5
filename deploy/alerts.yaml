# For Prometheus or vmalert, on pushed or scraped data. A rate of seconds is a number of
# tasks: 0.5 is one task that waits half of the time.
groups:
  - name: cgmeter-workloads
    rules:
      # On full CPUs the hog waits most, so one that has two thirds of the CPU time is left out.
      - alert: CgmeterNoisyNeighbour
        expr: |
          sum by (host_name, k8s_namespace_name, cgmeter_workload_name) (
            rate(cgmeter_sched_blame_time_seconds_total{cgmeter_blame_cause=~"workload|other_workloads"}[5m])
          ) > 0.1 > 0.25 * sum by (host_name, k8s_namespace_name, cgmeter_workload_name) (
            rate(cgmeter_cpu_time_seconds_total[5m])
          ) unless sum by (host_name, k8s_namespace_name, cgmeter_workload_name) (
            rate(cgmeter_cpu_time_seconds_total[5m])
          ) >= on (host_name) group_left 2 / 3 * sum by (host_name) (
            rate(cgmeter_cpu_time_seconds_total[5m])
          )
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.cgmeter_workload_name }} on {{ $labels.host_name }} waits behind other workloads"
          description: It waits over a quarter as long as it runs. `cgmeter why` names the culprits.

      - alert: CgmeterThrottled
        expr: |
          sum by (host_name, k8s_namespace_name, cgmeter_workload_name) (
            rate(cgmeter_sched_blame_time_seconds_total{cgmeter_blame_cause="throttled"}[5m])
          ) > 0.1 > 0.25 * sum by (host_name, k8s_namespace_name, cgmeter_workload_name) (
            rate(cgmeter_cpu_time_seconds_total[5m])
          )
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.cgmeter_workload_name }} on {{ $labels.host_name }} waits for its CPU quota"
          description: It is throttled over a quarter as long as it runs. Raise the limit, or use fewer threads.

      # Stalls that a workload causes itself are left out: waiting for its own I/O is part of its work.
      - alert: CgmeterStalled
        expr: |
          sum by (host_name, k8s_namespace_name, cgmeter_workload_name, cgmeter_stall_resource) (
            rate(cgmeter_stall_blame_time_seconds_total{cgmeter_blame_cause!="self"}[5m])
          ) > 0.25 > on (host_name, k8s_namespace_name, cgmeter_workload_name) group_left
          0.25 * sum by (host_name, k8s_namespace_name, cgmeter_workload_name) (
            rate(cgmeter_cpu_time_seconds_total[5m])
          )
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.cgmeter_workload_name }} on {{ $labels.host_name }} is stalled: {{ $labels.cgmeter_stall_resource }}"
          description: It stalls over a quarter as long as it runs. `cgmeter why` names the limit or the culprit.

      # The series begins with the first kill, so increase() misses that one. The second line finds it.
      - alert: CgmeterOomKill
        expr: |
          increase(cgmeter_memory_oom_kills_total[10m]) > 0
            or (cgmeter_memory_oom_kills_total unless cgmeter_memory_oom_kills_total offset 10m)
        labels:
          severity: warning
        annotations:
          summary: "A process of {{ $labels.cgmeter_workload_name }} on {{ $labels.host_name }} was killed for lack of memory"
          description: "`cgmeter why --since` names the limit."

      - alert: CgmeterStarved
        expr: |
          rate(cgmeter_sched_wait_time_seconds_total[5m]) > 0.9
            and rate(cgmeter_cpu_time_seconds_total[5m]) < 0.01
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.cgmeter_workload_name }} on {{ $labels.host_name }} gets no CPU"
          description: It is always runnable and hardly runs. Look for a real-time task, a tiny quota or a tiny weight.

  - name: cgmeter-agent
    rules:
      - alert: CgmeterSilent
        expr: |
          count by (host_name) (last_over_time(cgmeter_agent_cpu_time_seconds_total[1h]))
            unless count by (host_name) (last_over_time(cgmeter_agent_cpu_time_seconds_total[10m]))
        labels:
          severity: info
        annotations:
          summary: cgmeter on {{ $labels.host_name }} has stopped reporting
          description: This also fires, for under an hour, when a node is taken away.

      # Four reasons are left out. With page_full, the usage is still in `overflow`. The others are
      # limits of the kernel, and have no remedy.
      - alert: CgmeterDropping
        expr: |
          sum by (host_name, cgmeter_drop_reason) (
            rate(cgmeter_agent_drops_total{cgmeter_drop_reason!~"missed_exit|untimed_request|last_switch|no_row|page_full"}[10m])
          ) > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "cgmeter on {{ $labels.host_name }} keeps dropping: {{ $labels.cgmeter_drop_reason }}"
          description: Its log gives the remedy.

      - alert: CgmeterCounterStopped
        expr: |
          cgmeter_agent_event_up == 0 and max_over_time(cgmeter_agent_event_up[1d]) == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.cgmeter_perf_event }} has stopped counting on {{ $labels.host_name }}"
          description: Something else may hold the PMU. Run `cgmeter doctor`.
