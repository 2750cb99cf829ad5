{{- if not .Values.tokenSecret }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "cgmeter.metadata" . | nindent 2 }}
data:
  {{- /* An upgrade keeps the token. `helm template` cannot look it up, and draws a new one. */}}
  {{- $installed := lookup "v1" "Secret" .Release.Namespace (include "cgmeter.name" .) }}
  token: {{ dig "data" "token" "" $installed | default (randAlphaNum 43 | b64enc) | quote }}
{{- end }}
