apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - claim.yaml
  - job.yaml
configMapGenerator:
  - name: helpdesk-rows
    files: [helpdesk.jsonl]
configurations:
  - references.yaml
