# The same job as 2-grpo.yaml, with the agent written for the OpenAI Agents SDK.
apiVersion: finetune.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: parcels-agents-sdk
spec:
  model:
    fromJob: parcels-sft
  code: {path: agent, requirements: [openai-agents==0.30.0]}
  data:
    train: [{path: train.jsonl}]
    eval: [{path: held-out.jsonl}] # 72 other parcels
    maxLength: 384 # Memory is planned for the longest episode.
  method: grpo
  grpo:
    agent: {entrypoint: "with_agents_sdk:episode"}
    generations: 6
    maxNewTokens: 40
  lora: {}
  training: {maxSteps: 20, batchSize: 8, learningRate: 3.0e-4, schedule: constant}
  strategy: {microBatchTokens: 2400} # A whole group then fits in a micro-batch, which computes its shared tokens once.
