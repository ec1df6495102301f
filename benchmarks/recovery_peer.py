"""TRL's SFTTrainer as people run it under torchrun's restarts. Arguments: the model, the rows and a folder.

Each rank notes its process id there, and rank 0 each finished step.
"""

import json
import os
import sys
import time
from pathlib import Path

from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint
from trl import SFTConfig, SFTTrainer

model, rows, folder = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
(folder / f"rank-{os.environ['RANK']}.pid").write_text(str(os.getpid()))


class StepLog(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.is_world_process_zero:
            attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"]) + 1
            with (folder / "metrics.jsonl").open("a") as log:
                print(json.dumps({"step": state.global_step, "attempt": attempt, "time": time.time()}), file=log)


settings = SFTConfig(
    output_dir=str(folder),
    use_cpu=True,
    bf16=False,
    ddp_backend="gloo",
    per_device_train_batch_size=3,
    max_steps=10**6,
    save_steps=10,
    save_total_limit=2,
    report_to="none",
    disable_tqdm=True,
)
SFTTrainer(
    model=AutoModelForCausalLM.from_pretrained(model),
    args=settings,
    train_dataset=Dataset.from_list([json.loads(line) for line in rows.read_text(encoding="utf-8").splitlines()]),
    processing_class=AutoTokenizer.from_pretrained(model),
    callbacks=[StepLog()],
).train(resume_from_checkpoint=get_last_checkpoint(folder))
