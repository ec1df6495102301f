# Not operator/, which the first of these applies.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - operator.yaml
  - jobs.yaml
