{{- if .Values.podDisruptionBudget.enabled -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "finetune-operator.fullname" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "finetune-operator.labels" . | nindent 4 }}
spec:
  # Unlike minAvailable, this lets a single replica go.
  maxUnavailable: 1
  # Otherwise pods that crash could never be evicted.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "finetune-operator.selectorLabels" . | nindent 6 }}
{{- end }}
