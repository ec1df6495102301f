{{- $policy := .Values.admissionPolicy | default dict }}
{{- if $policy.enabled }}
{{- $name := include "finetune-operator.fullname" . }}
{{- if and $policy.allowPodTemplate $policy.allowTrustRemoteCode $policy.allowUserCode (not $policy.images) (not $policy.maxNodes) }}
  {{- fail "admissionPolicy.enabled is true, but the policy limits nothing. Set images, maxNodes or one of the allow values." }}
{{- end }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- include "finetune-operator.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [finetune.dev]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: [finetunejobs]
  {{- with .Values.watchNamespaces }}
  matchConditions:
    - name: is-watched
      expression: {{ printf "request.namespace in %s" (toJson .) | quote }}
  {{- end }}
  # Each rule lets an update keep what the job already has, so that an older job can still be suspended or deleted.
  variables:
    - name: spec
      expression: dyn(object.spec)
    - name: old
      expression: "oldObject == null ? dyn({'workers': {}, 'model': {}}) : dyn(oldObject.spec)"
    {{- if $policy.images }}
    {{- range $spec := list "spec" "old" }}
    - name: {{ $spec }}Images
      expression: >-
        [variables.{{ $spec }}.workers.?image.orValue('')]
        + variables.{{ $spec }}.workers.?podTemplate.?spec.?containers.orValue([]).map(each, each.?image.orValue(''))
        + variables.{{ $spec }}.workers.?podTemplate.?spec.?initContainers.orValue([]).map(each, each.?image.orValue(''))
        + variables.{{ $spec }}.workers.?podTemplate.?spec.?volumes.orValue([]).map(each, each.?image.?reference.orValue(''))
    {{- end }}
    {{- end }}
  validations:
    {{- with $policy.images }}
    {{- $allowed := append . $.Values.worker.image.repository | uniq }}
    {{- $patterns := list }}
    {{- range $allowed }}
      {{- /* A star in the registry's name must not reach into the path, or any registry would match. */}}
      {{- $parts := regexQuoteMeta . | splitn "/" 2 }}
      {{- $path := $parts._1 | default "" | replace "\\*" ".*" }}
      {{- $patterns = append $patterns (list ($parts._0 | replace "\\*" "[^/]*") $path | compact | join "/") }}
    {{- end }}
    {{- $pattern := printf "^(%s)(:[-.\\w]+)?(@sha256:[0-9a-f]{64})?$" (join "|" $patterns) }}
    - expression: {{ printf "variables.specImages.all(image, image == '' || image in variables.oldImages || image.matches(%s))" (toJson $pattern) | quote }}
      message: {{ printf "workers.image and the images in workers.podTemplate have to come from: %s" (join ", " $allowed) | quote }}
    {{- end }}
    {{- with $policy.maxNodes | int }}
    - expression: variables.spec.workers.nodes <= {{ . }} || variables.spec.workers.nodes <= variables.old.workers.?nodes.orValue(0)
      message: workers.nodes may be at most {{ . }} on this cluster
    {{- end }}
    {{- if not $policy.allowPodTemplate }}
    - expression: >-
        size(variables.spec.workers.?podTemplate.orValue({})) == 0
        || variables.spec.workers.?podTemplate == variables.old.workers.?podTemplate
      {{- $profiles := keys (.Values.worker.profiles | default dict) | sortAlpha | join ", " }}
      message: {{ print "workers.podTemplate is not allowed on this cluster" (empty $profiles | ternary "" (print "; set workers.profile to one of: " $profiles)) | quote }}
    {{- end }}
    {{- if not $policy.allowTrustRemoteCode }}
    - expression: >-
        !variables.spec.model.?trustRemoteCode.orValue(false) || variables.spec.model == variables.old.model
      message: model.trustRemoteCode is not allowed on this cluster
    {{- end }}
    {{- if not $policy.allowUserCode }}
    - expression: >-
        !has(variables.spec.grpo)
        || (variables.spec.?grpo.?rewards == variables.old.?grpo.?rewards && variables.spec.method == variables.old.method)
      message: grpo.rewards runs the job's own code, which is not allowed on this cluster
    - expression: "!has(variables.spec.code) || variables.spec.?code == variables.old.?code"
      message: code.path and code.requirements run the job's own code, which is not allowed on this cluster
    - expression: >-
        variables.spec.?evaluation.?metrics.orValue([]).all(metric, !(has(metric.source) || has(metric.entrypoint))
        || metric in variables.old.?evaluation.?metrics.orValue([]))
      message: a metric with source or entrypoint runs the job's own code, which is not allowed on this cluster
    {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "finetune-operator.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
  {{- with $policy.namespaceSelector }}
  matchResources:
    namespaceSelector:
      {{- toYaml . | nindent 6 }}
  {{- end }}
{{- end }}
