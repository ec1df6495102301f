apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "finetune-operator.fullname" . }}
  labels:
    {{- include "finetune-operator.labels" . | nindent 4 }}
rules:
  - apiGroups: [finetune.dev]
    resources: [finetunejobs]
    verbs: [get, list, watch]
  - apiGroups: [finetune.dev]
    resources: [finetunejobs/status]
    verbs: [update]
  # Some clusters demand this of whoever sets blockOwnerDeletion on a pod's reference to its job.
  - apiGroups: [finetune.dev]
    resources: [finetunejobs/finalizers]
    verbs: [update]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "finetune-operator.fullname" . }}
  labels:
    {{- include "finetune-operator.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "finetune-operator.fullname" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "finetune-operator.fullname" . }}
    namespace: {{ .Release.Namespace | quote }}
