# A job's series move to another pod when the leader changes, so every rule on jobs aggregates the pod away.
groups:
  - name: finetune-operator
    rules:
      - alert: FineTuneOperatorHasNoLeader
        expr: absent(finetune_operator_leader{job="finetune-system/finetune-operator"} == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No operator leads, so no job starts or recovers. Check its pods and its Lease.
      - alert: FineTuneOperatorPassesFail
        expr: |
          sum by (namespace) (rate(finetune_operator_passes_total{job="finetune-system/finetune-operator", result="error"}[10m]))
            / sum by (namespace) (rate(finetune_operator_passes_total{job="finetune-system/finetune-operator"}[10m]))
            > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over a tenth of the operator's reconciles end in an error. Read the leader's log.
  - name: finetune-jobs
    rules:
      - alert: FineTuneJobFailed
        expr: max by (namespace, name, reason) (finetune_job_phase{job="finetune-system/finetune-operator", phase="Failed"}) == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.name }} failed with {{ $labels.reason }}. Read its status.message."
      - alert: FineTuneJobKeepsFailing
        expr: |
          max by (namespace, name) (finetune_job_failures_total{job="finetune-system/finetune-operator"})
            - min by (namespace, name) (min_over_time(finetune_job_failures_total{job="finetune-system/finetune-operator"}[1h]))
            >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.name }} had {{ $value }} failures within an hour. Read its events."
      - alert: FineTuneJobIsNotTraining
        # The two minutes bridge a change of leader, which would start the hour again.
        expr: |
          max by (namespace, name) (
            max_over_time(finetune_job_phase{job="finetune-system/finetune-operator", phase=~"Pending|Starting|Recovering"}[2m])
            or max_over_time(finetune_job_phase{job="finetune-system/finetune-operator", reason="WaitingForAgent"}[2m])
          ) == 1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.name }} has waited for an hour. Read its status.message."
      - alert: FineTuneJobCheckpointIsOld
        expr: |
          max by (namespace, name) (finetune_job_checkpoint_age_seconds{job="finetune-system/finetune-operator"}) > 3600
            and on (namespace, name) finetune_job_phase{job="finetune-system/finetune-operator", phase="Running", reason!="WaitingForAgent"} == 1
        # A job that resumes after a long wait needs time for its next save.
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.name }} has not saved for over an hour. Check its storage."
