apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "cgmeter.metadata" . | nindent 2 }}
data:
  {{- $own := dict "listen" (print ":" .Values.port) "host-root" "/host" "token-file" "/etc/cgmeter/token" }}
  {{- with .Values.criSocket }}
  {{- $_ := set $own "cri-socket" (print "/host/cri/" (base .)) }}
  {{- end }}
  {{- if (.Values.record).enabled }}
  {{- $_ := set $own "record" "/var/lib/cgmeter" }}
  {{- $_ := set $own "record-size" .Values.record.size }}
  {{- with .Values.record.age }}
  {{- $_ := set $own "record-age" . }}
  {{- end }}
  {{- end }}
  cgmeter.toml: |
    {{- mergeOverwrite $own .Values.config | toToml | trim | nindent 4 }}
