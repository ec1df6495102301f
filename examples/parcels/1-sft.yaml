# SmolLM2 has never seen a tool. This job teaches it how a call is written, on tools that have nothing to do with parcels.
apiVersion: finetune.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: parcels-sft
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    chatTemplateFrom: {builtin: chatml} # The model's own template leaves tools out.
  data:
    train: [{path: other-tools.jsonl}] # 32 model-written conversations
  lora: {}
  training: {batchSize: 2, learningRate: 1.5e-3, warmupSteps: 2, schedule: linear}
  output: {merge: true, dtype: fp32}
