# docs/reference/chart-values.md describes every value.

# The operator's image, built from operator/Dockerfile.
image:
  repository: finetune-operator
  tag: ""  # Empty: the chart's appVersion.
  digest: ""  # sha256:…, which wins over the tag.
  pullPolicy: IfNotPresent

worker:
  # The image of a job that names none, built from worker_image/Dockerfile. A job that has trained keeps its own.
  image:
    repository: finetune-worker
    tag: ""  # Empty: the chart's appVersion.
    digest: ""
  # For every job's pods, written as in spec.workers. A job's own settings win.
  defaults:
    env: []
    podTemplate: {}
  # Named sets of `resources`, `podTemplate` and `env`. A job chooses one with workers.profile.
  profiles: {}
  # A ReadWriteMany claim of this name in each job's namespace keeps the downloaded models. Empty: each pod's own disk.
  modelCache:
    claimName: ""

vllm:
  # vLLM's own image, for rollout pods with `engine: vllm` whose job sets no rollouts.image.
  image:
    repository: vllm/vllm-openai
    tag: v0.32.0
    digest: ""

# Leaves the uids of the operator and the workers to the cluster's admission, as OpenShift demands.
platformAssignsUids: false

# Limits what a job may ask for, through a ValidatingAdmissionPolicy. It needs Kubernetes 1.30 or later.
admissionPolicy:
  enabled: false
  images: []  # Repositories besides the chart's own, in which * stands for any text. Empty: any image.
  maxNodes: 0  # Workers and rollout pods together. 0: no limit.
  allowPodTemplate: true
  allowTrustRemoteCode: true
  allowUserCode: true
  namespaceSelector: {}

# Empty: all. Otherwise the chart makes Roles in these namespaces, and no ClusterRole.
watchNamespaces: []
# How long a job may hold some nodes, but too few to start.
gangSeconds: 300
logFormat: json  # json | text

crds:
  install: true

networkPolicy:
  # One policy for the operator, and one for each job that admits only its peers and the operator.
  enabled: true
  # Who may reach the operator's port, as in a policy's `from`. Empty: anyone.
  metricsFrom: []
  # For namespaces that deny egress by default: workers may reach their peers and what these rules allow.
  workerEgress:
    enabled: false
    rules: []

metrics:
  # These two need the Prometheus operator's CRDs. Their labels are those that your Prometheus selects by.
  serviceMonitor:
    enabled: false
    labels: {}
    interval: 30s
  prometheusRule:
    enabled: false
    labels: {}
  # A ConfigMap for Grafana's sidecar.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"

# All that follows is for the operator's pods. A job sets its own in spec.workers.
replicas: 2  # One leads, and the others stand by.
podDisruptionBudget:
  enabled: true
imagePullSecrets: []
resources:
  requests:
    cpu: 50m
    memory: 128Mi
  limits:
    memory: 512Mi
priorityClassName: ""
podLabels: {}
podAnnotations: {}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  seccompProfile:
    type: RuntimeDefault
nodeSelector: {}
tolerations: []
affinity: {}
