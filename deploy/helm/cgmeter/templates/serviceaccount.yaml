{{- if .Values.serviceAccount.create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "cgmeter.metadata" . | nindent 2 }}
automountServiceAccountToken: false
{{- end }}
