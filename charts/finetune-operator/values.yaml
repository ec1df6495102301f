# The operator's image, built from operator/Dockerfile.
image:
  repository: finetune-operator
  tag: ""  # Empty: the chart's appVersion.
  pullPolicy: IfNotPresent

worker:
  # The image of a job that names none, built from worker_image/Dockerfile. A job keeps the one that it started with.
  image:
    repository: finetune-worker
    tag: ""  # Empty: the chart's appVersion.

# All that follows is for the operator's pod. A job sets its own in spec.workers.
imagePullSecrets: []
resources:
  requests:
    cpu: 50m
    memory: 128Mi
  limits:
    memory: 512Mi
nodeSelector: {}
tolerations: []
affinity: {}
