apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "finetune-operator.fullname" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "finetune-operator.labels" . | nindent 4 }}
