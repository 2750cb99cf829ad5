apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "cgmeter.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "cgmeter.selector" . | nindent 6 }}
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        {{- merge (include "cgmeter.selector" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- $checksum := include (print .Template.BasePath "/configmap.yaml") . | sha256sum }}
        {{- merge (dict "checksum/config" $checksum) .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      # The kernel shows the agent only the tasks of its own PID namespace.
      hostPID: true
      automountServiceAccountToken: false
      {{- with .Values.serviceAccount.create | ternary (include "cgmeter.name" .) .Values.serviceAccount.name }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      {{- with .Values.seLinuxType }}
      securityContext:
        seLinuxOptions: {type: {{ quote . }}}
      {{- end }}
      # A Service named cgmeter would set variables that look like the agent's own.
      enableServiceLinks: false
      {{- pick .Values "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "priorityClassName" | toYaml | nindent 6 }}
      containers:
        - name: cgmeter
          image: "{{ required "set image.repository to where you pushed deploy/Containerfile" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [run, --config, /etc/cgmeter/cgmeter.toml]
          env:
            - name: CGMETER_NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: NODE_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            {{- with .Values.otlp.endpoint }}
            - name: OTEL_EXPORTER_OTLP_ENDPOINT
              value: {{ quote . }}
            {{- end }}
            {{- with .Values.otlp.headersSecret }}
            - name: OTEL_EXPORTER_OTLP_HEADERS
              valueFrom: {secretKeyRef: {name: {{ quote . }}, key: headers}}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: metrics
              containerPort: {{ .Values.port }}
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          # The agent is needed most when its node is overloaded, so this probe is slow to kill it.
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 5
          {{- pick .Values "securityContext" "resources" | toYaml | nindent 10 }}
          volumeMounts:
            - {name: config, mountPath: /etc/cgmeter, readOnly: true}
            - name: cgroups
              mountPath: /host/sys/fs/cgroup
              readOnly: true
              {{- if semverCompare ">=1.31-0" .Capabilities.KubeVersion.Version }}
              # With cgroup v1, each controller is a mount of its own below this one.
              recursiveReadOnly: IfPossible
              {{- end }}
            - {name: pod-logs, mountPath: /host/var/log/pods, readOnly: true}
            - {name: container-logs, mountPath: /host/var/log/containers, readOnly: true}
            {{- if (.Values.record).enabled }}
            - {name: recording, mountPath: /var/lib/cgmeter}
            {{- end }}
            {{- if .Values.criSocket }}
            - {name: cri, mountPath: /host/cri, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: config
          projected:
            sources:
              - configMap: {name: {{ include "cgmeter.name" . }}}
              # `cgmeter --from` in the pod finds the token here.
              - secret:
                  name: {{ .Values.tokenSecret | default (include "cgmeter.name" .) | quote }}
                  items: [{key: token, path: token, mode: 0400}]
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        - name: pod-logs
          hostPath: {path: {{ quote .Values.podLogsDir }}, type: Directory}
        - name: container-logs
          hostPath: {path: /var/log/containers, type: Directory}
        {{- if (.Values.record).enabled }}
        - name: recording
          hostPath: {path: {{ quote .Values.record.hostPath }}, type: DirectoryOrCreate}
        {{- end }}
        {{- with .Values.criSocket }}
        # This mounts the folder, because a runtime that restarts makes a new socket.
        - name: cri
          hostPath: {path: {{ dir . | quote }}, type: Directory}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
