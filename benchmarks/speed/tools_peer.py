"""TRL's GRPO with a tool. Arguments: what `sides.run_peer` wrote, and a file for the figures."""

import json
import random
import sys
import time
from pathlib import Path

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl.chat_template_utils import qwen3_template

from benchmarks.speed.functions.tracking import track

order, metrics = json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2])
job, settings = order["job"], order["settings"]
source, is_half = job["model"]["path"], job["strategy"]["precision"] == "bf16"
episodes = job["training"]["batchSize"] * job["grpo"]["generations"]
rows = map(json.loads, Path(job["data"]["train"][0]["path"]).read_text().splitlines())
tokenizer = AutoTokenizer.from_pretrained(source)
# The built-in ChatML writes calls as Qwen3 does.
tokenizer.response_template = qwen3_template
# TRL's limit is on the whole episode: two answers, and the tool's result between them.
RESULT_TOKENS = 48


class StepLog(TrainerCallback):
    def on_step_begin(self, *_, **__):
        self.began = time.time()

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            line = {"time": time.time(), "seconds": time.time() - self.began, "toolCalls": logs["tools/call_frequency"]}
            with metrics.open("a") as file:
                print(json.dumps(line), file=file)


def reward(completions, **_):
    return [random.random() for _ in completions]


per_pass = min(episodes, settings.pop("per_device_train_batch_size"))
arguments = trl.GRPOConfig(
    output_dir=str(metrics.parent / "trl"),
    use_cpu=not torch.cuda.is_available(),
    bf16=is_half,
    per_device_train_batch_size=per_pass,
    gradient_accumulation_steps=episodes // per_pass,
    activation_checkpointing=False,
    num_generations=job["grpo"]["generations"],
    max_completion_length=2 * job["grpo"]["maxNewTokens"] + RESULT_TOKENS,
    max_tool_calling_iterations=1,
    shuffle_dataset=False,
    learning_rate=job["training"]["learningRate"],
    lr_scheduler_type="constant",
    logging_steps=1,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
    **settings,
)
trl.GRPOTrainer(
    model=AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16 if is_half else torch.float32),
    peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
    args=arguments,
    reward_funcs=reward,
    # It is async, so TRL runs the calls of all episodes together.
    tools=[track],
    train_dataset=Dataset.from_list([{"prompt": [{"role": "user", "content": row["question"]}]} for row in rows]),
    processing_class=tokenizer,
    callbacks=[StepLog()],
).train()
