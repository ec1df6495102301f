# The control: the trained model, with the tool's answer withheld. A guess among the twelve cities would earn 0.08.
# Expect a warning that the rewards have no spread.
apiVersion: finetune.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: parcels-control
spec:
  model:
    fromJob: parcels
  code: {path: agent}
  data:
    train: [{path: train.jsonl}]
    eval: [{path: held-out.jsonl}]
    maxLength: 384 # Memory is planned for the longest episode.
  method: grpo
  grpo:
    agent: {entrypoint: "parcels:episode_without_the_route"}
    generations: 6
    maxNewTokens: 40
  lora: {}
  training: {maxSteps: 2, batchSize: 8, learningRate: 3.0e-4}
  strategy: {microBatchTokens: 2400} # A whole group then fits in a micro-batch, which computes its shared tokens once.
