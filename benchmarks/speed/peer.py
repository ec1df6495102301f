"""TRL's SFTTrainer on tokenised rows. Arguments: what `sides.trl` wrote, and a file for each step's figures."""

import json
import sys
import time
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback
from trl import SFTConfig, SFTTrainer

order, metrics = json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2])
job, sequences, settings = order["job"], order["sequences"], order["settings"]
(source,), training, is_half = job["model"].values(), job["training"], job["strategy"]["precision"] == "bf16"
batch = training["batchSize"]


class StepLog(TrainerCallback):
    def on_step_begin(self, *_, **__):
        self.began = time.time()

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            rows, now = sequences[(state.global_step - 1) * batch :][:batch], time.time()
            line = {"time": now, "seconds": now - self.began, "tokens": sum(len(row["ids"]) for row in rows)}
            with metrics.open("a") as file:
                print(json.dumps(line | {"loss": logs["loss"]}), file=file)


class OwnLoss(SFTTrainer):
    """The model's own loss, over all its logits. Without Triton, TRL's chunked one computes them twice."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return Trainer.compute_loss(self, model, inputs | {"use_cache": False}, return_outputs, num_items_in_batch)


def with_our_adapter(model):
    """The same initial weights, so that later losses can be compared too."""
    from finetune_worker.boxes import Box
    from finetune_worker.model.lora import fill_initial
    from finetune_worker.model.names import PEFT_PREFIX, tensor_name

    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"))
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            fill_initial(Box.whole(tensor_name(name.removeprefix(PEFT_PREFIX)), weight.detach()), weight.shape, 42)
    return model


# As ours: master weights in fp32, and frozen ones in the precision of the passes.
stored = torch.bfloat16 if is_half and "lora" in job else torch.float32
model = AutoModelForCausalLM.from_pretrained(source, dtype=stored, attn_implementation=settings.pop("attention", None))
rows = min(batch, settings.pop("per_device_train_batch_size", 8))
trainer = OwnLoss if settings.pop("own_loss", False) else SFTTrainer
arguments = SFTConfig(
    output_dir=str(metrics.parent / "trl"),
    use_cpu=not torch.cuda.is_available(),
    bf16=is_half,
    per_device_train_batch_size=rows,
    gradient_accumulation_steps=batch // rows,
    max_steps=training["maxSteps"],
    max_length=None,
    learning_rate=training["learningRate"],
    lr_scheduler_type="constant",
    train_sampling_strategy="sequential",
    logging_steps=1,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
    **settings,
)
trainer(
    model=with_our_adapter(model) if "lora" in job else model,
    args=arguments,
    train_dataset=Dataset.from_list([{"input_ids": row["ids"], "labels": row["labels"]} for row in sequences]),
    processing_class=AutoTokenizer.from_pretrained(source),
    callbacks=[StepLog()],
).train()
