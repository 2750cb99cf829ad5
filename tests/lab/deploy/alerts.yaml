# For `promtool test rules`.
# In `0+30x40`, a series starts at 0 and grows by 30 a minute for 40 minutes.
rule_files: [../../../deploy/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a wait alerts only when it is long, both in itself and beside the time run
    interval: 1m
    input_series:
      - {series: 'cgmeter_cpu_time_seconds_total{cgmeter_workload_name="victim"}', values: 0+30x40}
      - {series: 'cgmeter_sched_blame_time_seconds_total{cgmeter_workload_name="victim", cgmeter_blame_cause="workload"}', values: 0+5x40}
      - {series: 'cgmeter_sched_blame_time_seconds_total{cgmeter_workload_name="victim", cgmeter_blame_cause="other_workloads"}', values: 0+5x40}
      - {series: 'cgmeter_cpu_time_seconds_total{cgmeter_workload_name="large"}', values: 0+600x40}
      - {series: 'cgmeter_sched_blame_time_seconds_total{cgmeter_workload_name="large", cgmeter_blame_cause="workload"}', values: 0+30x40}
      - {series: 'cgmeter_sched_blame_time_seconds_total{cgmeter_workload_name="large", cgmeter_blame_cause="throttled"}', values: 0+30x40}
      - {series: 'cgmeter_sched_blame_time_seconds_total{cgmeter_workload_name="large", cgmeter_blame_cause="self"}', values: 0+600x40}
      - {series: 'cgmeter_sched_wait_time_seconds_total{cgmeter_workload_name="large"}', values: 0+660x40}
      - {series: 'cgmeter_cpu_time_seconds_total{cgmeter_workload_name="tiny"}', values: 0+0.1x40}
      - {series: 'cgmeter_sched_blame_time_seconds_total{cgmeter_workload_name="tiny", cgmeter_blame_cause="workload"}', values: 0+1x40}
      - {series: 'cgmeter_sched_wait_time_seconds_total{cgmeter_workload_name="tiny"}', values: 0+1x40}
      - {series: 'cgmeter_cpu_time_seconds_total{cgmeter_workload_name="capped"}', values: 0+0.1x40}
      - {series: 'cgmeter_sched_blame_time_seconds_total{cgmeter_workload_name="capped", cgmeter_blame_cause="throttled"}', values: 0+59x40}
      - {series: 'cgmeter_sched_wait_time_seconds_total{cgmeter_workload_name="capped"}', values: 0+59x40}
    promql_expr_test:
      - expr: count by (alertname, cgmeter_workload_name) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="CgmeterNoisyNeighbour", cgmeter_workload_name="victim"}', value: 1}
          - {labels: '{alertname="CgmeterThrottled", cgmeter_workload_name="capped"}', value: 1}
          - {labels: '{alertname="CgmeterStarved", cgmeter_workload_name="capped"}', value: 1}

  - name: a job that takes most of the host is no victim, though it waits
    interval: 1m
    input_series:
      - {series: 'cgmeter_cpu_time_seconds_total{host_name="a", cgmeter_workload_name="api"}', values: 0+30x40}
      - {series: 'cgmeter_sched_blame_time_seconds_total{host_name="a", cgmeter_workload_name="api", cgmeter_blame_cause="workload"}', values: 0+20x40}
      - {series: 'cgmeter_cpu_time_seconds_total{host_name="a", cgmeter_workload_name="batch"}', values: 0+90x40}
      - {series: 'cgmeter_sched_blame_time_seconds_total{host_name="a", cgmeter_workload_name="batch", cgmeter_blame_cause="workload"}', values: 0+30x40}
      - {series: 'cgmeter_cpu_time_seconds_total{host_name="b", cgmeter_workload_name="large"}', values: 0+600x40}
    promql_expr_test:
      - expr: count by (alertname, cgmeter_workload_name) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="CgmeterNoisyNeighbour", cgmeter_workload_name="api"}', value: 1}

  - name: a stall alerts unless it is the workload's own doing, and so does the first kill
    interval: 1m
    input_series:
      - {series: 'cgmeter_cpu_time_seconds_total{cgmeter_workload_name="db"}', values: 0+2x40}
      - {series: 'cgmeter_stall_blame_time_seconds_total{cgmeter_workload_name="db", cgmeter_stall_resource="disk", cgmeter_blame_cause="workload"}', values: 0+50x40}
      - {series: 'cgmeter_cpu_time_seconds_total{cgmeter_workload_name="backup"}', values: 0+2x40}
      - {series: 'cgmeter_stall_blame_time_seconds_total{cgmeter_workload_name="backup", cgmeter_stall_resource="disk", cgmeter_blame_cause="self"}', values: 0+50x40}
      - {series: 'cgmeter_cpu_time_seconds_total{cgmeter_workload_name="large"}', values: 0+600x40}
      - {series: 'cgmeter_stall_blame_time_seconds_total{cgmeter_workload_name="large", cgmeter_stall_resource="kernel", cgmeter_blame_cause="unknown"}', values: 0+30x40}
      - {series: 'cgmeter_memory_oom_kills_total{cgmeter_workload_name="killed"}', values: _x25 1x15}
      - {series: 'cgmeter_memory_oom_kills_total{cgmeter_workload_name="long ago"}', values: 3x40}
    promql_expr_test:
      - expr: count by (alertname, cgmeter_workload_name) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="CgmeterStalled", cgmeter_workload_name="db"}', value: 1}
          - {labels: '{alertname="CgmeterOomKill", cgmeter_workload_name="killed"}', value: 1}

  - name: only a lasting change in an agent alerts
    interval: 1m
    input_series:
      - {series: 'cgmeter_agent_cpu_time_seconds_total{host_name="well"}', values: 0+1x50}
      - {series: 'cgmeter_agent_drops_total{host_name="well"}', values: 0 9x49}
      - {series: 'cgmeter_agent_drops_total{host_name="well", cgmeter_drop_reason="missed_exit"}', values: 0+1x50}
      - {series: 'cgmeter_agent_drops_total{host_name="well", cgmeter_drop_reason="no_row"}', values: 0+1x50}
      - {series: 'cgmeter_agent_event_up{host_name="well"}', values: 0x50}
      - {series: 'cgmeter_agent_cpu_time_seconds_total{host_name="ill"}', values: 0+1x30}
      - {series: 'cgmeter_agent_drops_total{host_name="ill"}', values: 0+1x50}
      - {series: 'cgmeter_agent_event_up{host_name="ill"}', values: 1x10 0x40}
    promql_expr_test:
      - expr: count by (alertname, host_name) (ALERTS{alertstate="firing"})
        eval_time: 45m
        exp_samples:
          - {labels: '{alertname="CgmeterSilent", host_name="ill"}', value: 1}
          - {labels: '{alertname="CgmeterDropping", host_name="ill"}', value: 1}
          - {labels: '{alertname="CgmeterCounterStopped", host_name="ill"}', value: 1}
