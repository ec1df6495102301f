{{- $policy := .Values.admissionPolicy | default dict }}
{{- if $policy.enabled }}
{{- $name := include "finetune-operator.fullname" . }}
{{- $roles := list "workers" "rollouts" }}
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
    {{- range $role := $roles }}
    {{- $block := printf "variables.%s.?%s" $spec $role }}
    - name: {{ $spec }}{{ title $role }}Images
      expression: >-
        [{{ $block }}.?image.orValue('')]
        + {{ $block }}.?podTemplate.?spec.?containers.orValue([]).map(each, each.?image.orValue(''))
        + {{ $block }}.?podTemplate.?spec.?initContainers.orValue([]).map(each, each.?image.orValue(''))
        + {{ $block }}.?podTemplate.?spec.?volumes.orValue([]).map(each, each.?image.?reference.orValue(''))
    {{- end }}
    {{- end }}
    {{- end }}
  validations:
    {{- range $role := $policy.images | empty | ternary list $roles }}
    {{- $vllm := eq $role "rollouts" | ternary (($.Values.vllm).image).repository "" }}
    {{- $allowed := concat $policy.images (list $.Values.worker.image.repository $vllm) | compact | uniq }}
    {{- $patterns := list }}
    {{- range $allowed }}
      {{- /* A star in the registry's name must not reach into the path, or any registry would match. */}}
      {{- $parts := regexQuoteMeta . | splitn "/" 2 }}
      {{- $path := $parts._1 | default "" | replace "\\*" ".*" }}
      {{- $patterns = append $patterns (list ($parts._0 | replace "\\*" "[^/]*") $path | compact | join "/") }}
    {{- end }}
    {{- $pattern := printf "^(%s)(:[-.\\w]+)?(@sha256:[0-9a-f]{64})?$" (join "|" $patterns) }}
    - expression: {{ printf "variables.spec%sImages.all(image, image == '' || image in variables.old%sImages || image.matches(%s))" (title $role) (title $role) (toJson $pattern) | quote }}
      message: {{ printf "%s.image and the images in %s.podTemplate have to come from: %s" $role $role (join ", " $allowed) | quote }}
    {{- end }}
    {{- with $policy.maxNodes | int }}
    - expression: variables.spec.workers.nodes <= {{ . }} || variables.spec.workers.nodes <= variables.old.workers.?nodes.orValue(0)
      message: workers.nodes may be at most {{ . }} on this cluster
    - expression: >-
        variables.spec.?rollouts.?replicas.orValue(0) == 0
        || variables.spec.workers.nodes + variables.spec.rollouts.replicas <= {{ . }}
        || variables.spec.workers.nodes + variables.spec.rollouts.replicas
        <= variables.old.workers.?nodes.orValue(0) + variables.old.?rollouts.?replicas.orValue(0)
      message: workers.nodes and rollouts.replicas may be at most {{ . }} together on this cluster
    {{- end }}
    {{- if not $policy.allowPodTemplate }}
    {{- $profiles := keys (.Values.worker.profiles | default dict) | sortAlpha | join ", " }}
    {{- range $role := $roles }}
    - expression: >-
        size(variables.spec.?{{ $role }}.?podTemplate.orValue({})) == 0
        || variables.spec.?{{ $role }}.?podTemplate == variables.old.?{{ $role }}.?podTemplate
      message: {{ print $role ".podTemplate is not allowed on this cluster" (empty $profiles | ternary "" (print "; set workers.profile to one of: " $profiles)) | quote }}
    {{- end }}
    {{- end }}
    {{- if not $policy.allowTrustRemoteCode }}
    - expression: >-
        !variables.spec.model.?trustRemoteCode.orValue(false) || variables.spec.model == variables.old.model
      message: model.trustRemoteCode is not allowed on this cluster
    {{- end }}
    {{- if not $policy.allowUserCode }}
    - expression: >-
        size(variables.spec.?grpo.?rewards.orValue([])) == 0
        || (variables.spec.?grpo.?rewards == variables.old.?grpo.?rewards && variables.spec.method == variables.old.method)
      message: grpo.rewards runs the job's own code, which is not allowed on this cluster
    # An external agent runs outside the cluster.
    - expression: >-
        !(variables.spec.?grpo.?agent.?source.hasValue() || variables.spec.?grpo.?agent.?entrypoint.hasValue())
        || (variables.spec.?grpo.?agent == variables.old.?grpo.?agent && variables.spec.method == variables.old.method)
      message: grpo.agent with source or entrypoint runs the job's own code, which is not allowed on this cluster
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
