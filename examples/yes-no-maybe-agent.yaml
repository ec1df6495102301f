# yes-no-maybe.yaml as an agent, under megatron: the job's own function asks the model, and returns the reward.
apiVersion: finetune.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: yes-no-maybe-agent
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
  data:
    train:
      - path: yes-no-maybe.jsonl # 24 model-written prompts that offer the three words, with no answers
  method: grpo
  grpo:
    generations: 16
    maxNewTokens: 3
    agent:
      source: |
        import re

        WORTH = {"yes": 0.5, "no": 0.75, "maybe": 1.0}

        async def episode(client, model, prompt):
            response = await client.chat.completions.create(model=model, messages=[{"role": "user", "content": prompt}])
            first = re.search(r"[a-z]+", (response.choices[0].message.content or "").lower())
            return WORTH.get(first[0], 0.0) if first else 0.0
  lora: {}
  training:
    maxSteps: 30
    batchSize: 4
    learningRate: 3.0e-4
    schedule: constant
  strategy:
    type: megatron
