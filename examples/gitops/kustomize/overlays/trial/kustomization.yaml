# A few steps on one CPU node.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: helpdesk-trial
nameSuffix: -trial
resources:
  - namespace.yaml
  - ../../base
patches:
  - patch: |
      apiVersion: finetune.dev/v1alpha1
      kind: FineTuneJob
      metadata: {name: helpdesk}
      spec:
        training: {maxSteps: 10}
