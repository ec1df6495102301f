apiVersion: v1
kind: Namespace
metadata:
  name: finetune-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
