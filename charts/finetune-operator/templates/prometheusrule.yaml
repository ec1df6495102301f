{{- if .Values.metrics.prometheusRule.enabled -}}
{{- $selector := include "finetune-operator.scrapeJob" . | printf "job=%q" -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "finetune-operator.fullname" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "finetune-operator.labelsWith" (list . .Values.metrics.prometheusRule.labels) | nindent 4 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | replace `job="finetune-system/finetune-operator"` $selector | nindent 2 }}
{{- end }}
