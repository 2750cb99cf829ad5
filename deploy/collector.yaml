# An OpenTelemetry Collector gateway for cgmeter, in the contrib or k8s distribution, 0.146 or later.
# Its service account must get, list and watch pods, namespaces and replicasets.
receivers:
  # Go takes an address of either family in brackets.
  otlp:
    protocols:
      grpc:
        endpoint: "[${env:POD_IP}]:4317"
      http:
        endpoint: "[${env:POD_IP}]:4318"

processors:
  memory_limiter:
    check_interval: 1s
    limit_percentage: 80
    spike_limit_percentage: 20

  k8s_attributes:
    # Data that passed before the pods were known would lack their attributes, and make extra series.
    wait_for_metadata: true
    wait_for_metadata_timeout: 60s
    # Never `from: connection`, the default: every workload would get the agent's pod.
    pod_association:
      - sources:
          - from: resource_attribute
            name: k8s.pod.uid
      # Static pods, whose cgroups do not show their UIDs.
      - sources:
          - from: resource_attribute
            name: k8s.pod.name
          - from: resource_attribute
            name: k8s.namespace.name
    extract:
      # No container's fields: the sandbox and the total of a pod with one container
      # would get them too, and be counted as that container.
      metadata:
        - k8s.namespace.name
        - k8s.pod.name
        - k8s.pod.uid
        - k8s.deployment.name
        - k8s.statefulset.name
        - k8s.daemonset.name
        - k8s.job.name

# Nothing here batches, queues or retries. The agent must hear what the back end said: it keeps
# whatever was not stored, and sends it again. A queue would lose that in a restart, and a batch
# would let one node's refused sample cost every other node its data.
exporters:
  otlp_http:
    endpoint: ${env:BACKEND_OTLP_ENDPOINT}
    # Less than the agent's --otlp-timeout.
    timeout: 8s
    sending_queue:
      enabled: false
    retry_on_failure:
      enabled: false

service:
  pipelines:
    metrics:
      receivers: [otlp]
      processors: [memory_limiter, k8s_attributes]
      exporters: [otlp_http]
