{{- define "finetune-operator.fullname" -}}
{{- $name := contains .Chart.Name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) -}}
{{- $name | trunc 63 | trimSuffix "-" -}}
{{- end }}

{{- define "finetune-operator.selectorLabels" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "finetune-operator.labels" -}}
{{ include "finetune-operator.selectorLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- /* Flux appends "+<revision>" to a chart's version, and a label may not hold a plus. */}}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" | trunc 63 | trimSuffix "-" }}
{{- end }}

{{/* The labels of the chart, and further ones that cannot replace them. Takes the root and the further labels. */}}
{{- define "finetune-operator.labelsWith" -}}
{{- $ours := include "finetune-operator.labels" (first .) | fromYaml -}}
{{- merge $ours (last . | default dict) | toYaml -}}
{{- end }}

{{/* Takes the root and an image's values. */}}
{{- define "finetune-operator.image" -}}
{{- $image := last . -}}
{{ $image.repository }}:{{ $image.tag | default (first .).Chart.AppVersion }}{{ with $image.digest }}@{{ . }}{{ end }}
{{- end }}

{{/* A variable's value. The kubelet rewrites $(NAME) and $$, so a dollar is written as JSON's escape for it. */}}
{{- define "finetune-operator.jsonValue" -}}
{{- toJson . | replace "$" "\\u0024" | quote -}}
{{- end }}

{{- define "finetune-operator.port" -}}
8080
{{- end }}

{{- define "finetune-operator.metricsService" -}}
{{ include "finetune-operator.fullname" . | replace "." "-" | trunc 55 | trimSuffix "-" }}-metrics
{{- end }}

{{/* Prometheus's `job` label. It alone tells releases apart, since a job's metrics carry the job's own namespace. */}}
{{- define "finetune-operator.scrapeJob" -}}
{{ .Release.Namespace }}/{{ include "finetune-operator.fullname" . }}
{{- end }}
