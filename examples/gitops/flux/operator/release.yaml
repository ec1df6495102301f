apiVersion: source.toolkit.fluxcd.io/v1
kind: OCIRepository
metadata:
  name: finetune-operator
  namespace: finetune-system
spec:
  interval: 1h
  url: oci://registry.example.com/ml/charts/finetune-operator
  ref: {tag: 0.1.0}
  layerSelector:
    mediaType: application/vnd.cncf.helm.chart.content.v1.tar+gzip
    operation: copy
---
apiVersion: helm.toolkit.fluxcd.io/v2
kind: HelmRelease
metadata:
  name: finetune-operator
  namespace: finetune-system
spec:
  interval: 10m
  chartRef: {kind: OCIRepository, name: finetune-operator}
  install:
    remediation: {retries: 3}
  upgrade:
    remediation: {retries: 3}
  values:
    image: {repository: registry.example.com/ml/finetune-operator}
    worker:
      image: {repository: registry.example.com/ml/finetune-worker}
