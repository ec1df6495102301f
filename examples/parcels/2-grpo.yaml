# From right and wrong answers alone, the model learns to find a parcel's whereabouts in what the tracking tool returns.
apiVersion: finetune.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: parcels
spec:
  model:
    fromJob: parcels-sft
  code: {path: agent}
  data:
    train: [{path: train.jsonl}]
    eval: [{path: held-out.jsonl}] # 72 other parcels
    maxLength: 384 # Memory is planned for the longest episode.
  method: grpo
  grpo:
    agent: {entrypoint: "parcels:episode"}
    generations: 6
    maxNewTokens: 40
  lora: {}
  training: {maxSteps: 20, batchSize: 8, learningRate: 3.0e-4, schedule: constant}
  strategy: {microBatchTokens: 2400} # A whole group then fits in a micro-batch, which computes its shared tokens once.
  output: {merge: true, dtype: fp32}
