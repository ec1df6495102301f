# The whole run, sharded over two nodes with a GPU each.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: helpdesk-gpu
resources:
  - namespace.yaml
  - ../../base
patches:
  - target: {kind: FineTuneJob}
    patch: |
      # What a job trains is fixed, so raise this number to train something else. The claim keeps its name.
      - {op: replace, path: /metadata/name, value: helpdesk-1}
      - {op: add, path: /spec/strategy, value: {type: fsdp}}
      - {op: add, path: /spec/workers/nodes, value: 2}
      - {op: add, path: /spec/workers/resources/limits, value: {nvidia.com/gpu: 1}}
      - op: add
        path: /spec/workers/podTemplate/spec/tolerations
        value: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
