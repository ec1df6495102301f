{{- if .Values.metrics.dashboard.enabled -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "finetune-operator.fullname" . }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "finetune-operator.labelsWith" (list . .Values.metrics.dashboard.labels) | nindent 4 }}
data:
  finetune-operator.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
