{{- $name := include "finetune-operator.fullname" . }}
{{- $operatorLabels := include "finetune-operator.selectorLabels" . | fromYaml }}
{{- $policy := dict "enabled" .Values.networkPolicy.enabled "operatorLabels" $operatorLabels }}
{{- if .Values.networkPolicy.workerEgress.enabled }}
  {{- if not .Values.networkPolicy.enabled }}
    {{- fail "networkPolicy.workerEgress is part of each job's policy, so it needs networkPolicy.enabled: true." }}
  {{- end }}
  {{- $_ := set $policy "egress" (.Values.networkPolicy.workerEgress.rules | default list) }}
{{- end }}
{{- $given := .Values.worker.defaults | default dict }}
{{- $defaults := dict "env" ($given.env | default list) "podTemplate" ($given.podTemplate | default dict) -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "finetune-operator.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    type: RollingUpdate
    # An upgrade creates no extra pod, so a full quota cannot stall it.
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "finetune-operator.selectorLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "finetune-operator.labelsWith" (list . .Values.podLabels) | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      # A Service named `finetune-http` would otherwise set variables that look like our settings.
      enableServiceLinks: false
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- $security := .Values.podSecurityContext | default dict }}
      {{- with .Values.platformAssignsUids | default false | ternary (omit $security "runAsUser" "runAsGroup" "fsGroup") $security }}
      securityContext:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: operator
          image: {{ include "finetune-operator.image" (list . .Values.image) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [python, -m, finetune_operator]
          env:
            - name: FINETUNE_WORKER_IMAGE
              value: {{ include "finetune-operator.image" (list . .Values.worker.image) | quote }}
            {{- with (.Values.vllm).image }}
            - name: FINETUNE_VLLM_IMAGE
              value: {{ include "finetune-operator.image" (list $ .) | quote }}
            {{- end }}
            - name: FINETUNE_WORKER_DEFAULTS
              value: {{ include "finetune-operator.jsonValue" $defaults }}
            - name: FINETUNE_WORKER_PROFILES
              value: {{ include "finetune-operator.jsonValue" (.Values.worker.profiles | default dict) }}
            - name: FINETUNE_MODEL_CACHE_CLAIM
              value: {{ (.Values.worker.modelCache).claimName | default "" | quote }}
            - name: FINETUNE_PLATFORM_ASSIGNS_UIDS
              value: {{ .Values.platformAssignsUids | default false | quote }}
            - name: FINETUNE_WATCH_NAMESPACES
              value: {{ include "finetune-operator.jsonValue" (.Values.watchNamespaces | default list) }}
            - name: FINETUNE_NETWORK_POLICY
              value: {{ include "finetune-operator.jsonValue" $policy }}
            - name: FINETUNE_NAMESPACE
              value: {{ .Release.Namespace | quote }}
            - name: FINETUNE_SERVICE_ACCOUNT
              value: {{ $name }}
            - name: FINETUNE_LEASE
              value: {{ $name }}
            - name: FINETUNE_HTTP_PORT
              value: {{ include "finetune-operator.port" . | quote }}
            - name: FINETUNE_GANG_SECONDS
              value: {{ .Values.gangSeconds | int64 | quote }}
            - name: FINETUNE_LOG_FORMAT
              value: {{ .Values.logFormat }}
            # Without these two variables, libraries look up the user's name, and crash under a uid that has none.
            - name: POD_ID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            - name: USER
              value: finetune
          ports:
            - name: http
              containerPort: {{ include "finetune-operator.port" . }}
          # A restart does not help a pod on a loaded node, so it gets five minutes to start and two to answer.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 10
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
          {{- with .Values.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          volumeMounts:
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: tmp
          emptyDir: {}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "finetune-operator.selectorLabels" . | nindent 14 }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.nodeSelector }}
      nodeSelector:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.tolerations }}
      tolerations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.affinity }}
      affinity:
        {{- toYaml . | nindent 8 }}
      {{- end }}
