apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: finetune-operator
  namespace: argocd
  annotations:
    argocd.argoproj.io/compare-options: ServerSideDiff=true
spec:
  project: default
  source:
    repoURL: registry.example.com/ml/charts  # An OCI registry, written without oci://.
    chart: finetune-operator
    targetRevision: 0.1.0
    helm:
      valuesObject:
        image: {repository: registry.example.com/ml/finetune-operator}
        worker:
          image: {repository: registry.example.com/ml/finetune-worker}
  destination:
    server: https://kubernetes.default.svc
    namespace: finetune-system
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    managedNamespaceMetadata:
      labels:
        pod-security.kubernetes.io/enforce: restricted
    syncOptions:
      - CreateNamespace=true
      - ServerSideApply=true
