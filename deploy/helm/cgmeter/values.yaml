image:
  # Required. Build deploy/Containerfile, and push it to your registry.
  repository: ""
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

otlp:
  # Where to push. $(NODE_IP) reaches a Collector on the same node, over IPv4 or IPv6.
  endpoint: ""
  # A Secret whose key `headers` holds `name=value,name=value`.
  headersSecret: ""

# For /metrics and /healthz, on the pod's address.
port: 9464

# Readers of that port need a token to get process names, PIDs and stacks. The chart makes one, unless
# this names a Secret whose key `token` holds yours.
tokenSecret: ""

# Keeps every interval on the node, for `why --at`. The oldest go first.
record:
  enabled: true
  hostPath: /var/lib/cgmeter
  size: 1GiB
  # Also drop what is older than this, such as 7d.
  age: ""

# Any other settings, by their long flags' names.
config:
  interval: 30s
  otlp-compression: gzip

# Pods and containers get their names without this. It adds images and chosen labels,
# and gives the agent control of the runtime. Such as /run/containerd/containerd.sock.
criSocket: ""

# The kubelet's setting of that name.
podLogsDir: /var/log/pods

# Where SELinux is enforcing, a type that may use BPF and perf events: spc_t on RHEL and OpenShift.
seLinuxType: ""

# The agent uses no API. This is for an OpenShift SecurityContextConstraints to name.
serviceAccount:
  # Makes one with the DaemonSet's name.
  create: false
  # Or else an existing one.
  name: ""

securityContext:
  # Kubernetes gives added capabilities only to root.
  runAsUser: 0
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
    # Where kernel.perf_event_paranoid is 3 or more, counters also need SYS_ADMIN.
    add: [BPF, PERFMON]
  # Some runtimes' default profiles allow bpf(2) and perf_event_open(2) only to SYS_ADMIN.
  seccompProfile:
    type: Unconfined

# No CPU limit: a throttled agent is late to learn of new cgroups.
resources:
  requests:
    cpu: 20m
    memory: 128Mi
  limits:
    memory: 512Mi

# For the Prometheus Operator.
podMonitor:
  enabled: false
  interval: 30s
  labels: {}

nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
affinity: {}
priorityClassName: ""
podAnnotations: {}
podLabels: {}
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
