"""What activation checkpointing and context parallelism save of a rank's activations, and what checkpointing costs.

python -m benchmarks.activations [--model NAME] [--tokens 1024] [--rounds 5] [checkpointing] [context]
"""

import argparse
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from huggingface_hub import snapshot_download

from finetune_worker.agent.fork_server import warm_up
from finetune_worker.compat import cpu_allocator
from finetune_worker.data.rows import TokenSequence
from finetune_worker.methods.sft import loss_function
from tests.support.activation_bytes import activation_bytes, activation_bytes_of
from tests.support.engines import build, micro_batches_on_device, on_ranks
from tests.support.models import save_tiny_model
from tests.support.trial import Trial

KINDS = ("none", "selective", "full")
ADAPTERS = {"LoRA": {"rank": 16}, "All weights": None}
LONG, ROW = 16_384, 256
# Llama 3's proportions, at a size that a CPU can run on one long sequence.
SMALL = {"hidden_size": 64, "intermediate_size": 224, "num_attention_heads": 4, "num_key_value_heads": 2}
SMALL |= {"head_dim": 16, "num_hidden_layers": 4, "max_position_embeddings": LONG}


def clock(device: torch.device) -> float:
    """On a CPU this is the process's own time, which other work on the machine changes least."""
    if device.type == "cpu":
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def bytes_and_seconds(spec, group, tokens: int, rounds: int) -> dict[str, tuple[int, list[float]]]:
    """The kinds take turns in one process, each with an engine of its own."""
    cpu_allocator.tune(lean=False)
    ids = torch.randint(256, (max(1, tokens // ROW), ROW), generator=torch.Generator().manual_seed(0))
    rows = [[TokenSequence.with_spans(each, [(ROW // 2, ROW)])] for each in ids.tolist()]
    strategies = {}
    for kind in KINDS:
        settings = spec.strategy.model_copy(update={"activation_checkpointing": kind})
        own = spec.model_copy(update={"strategy": settings})
        strategies[kind] = build(own, group, tokens, weighs_targets_equally=True)
    found = {kind: (activation_bytes_of(strategy, rows).held, []) for kind, strategy in strategies.items()}
    for turn in range(rounds):
        for kind in KINDS[:: -1 if turn % 2 else 1]:
            batches, began = micro_batches_on_device(strategies[kind], rows), clock(group.device)
            strategies[kind].accumulate(batches, loss_function(rows))
            found[kind][1].append(clock(group.device) - began)
    return found


def checkpointing(scratch: Path, arguments: argparse.Namespace) -> None:
    model = arguments.model
    if not Path(model).exists():
        model = snapshot_download(model, allow_patterns=["*.json", "model*.safetensors"])
    print("| Trains | Checkpointing | Held, MiB | Of `none` | Time, over `none` |\n|---|---|---|---|---|")
    for name, lora in ADAPTERS.items():
        precision = "bf16" if torch.cuda.is_available() else "fp32"
        trial = Trial(scratch, model, "unused", lora=lora, strategy={"precision": precision})
        (found,) = on_ranks(trial, 1, bytes_and_seconds, arguments.tokens, arguments.rounds)
        plain_bytes, plain_seconds = found["none"]
        for kind, (size, seconds) in found.items():
            ratios = [own / plain for own, plain in zip(seconds, plain_seconds, strict=True)]
            times = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"| {name} | `{kind}` | {size / 2**20:,.0f} | {size / plain_bytes:.2f} | {times} |", flush=True)


def context(scratch: Path, _arguments: argparse.Namespace) -> None:
    model = save_tiny_model(scratch / "model", **SMALL)
    print("| Engine | Trains | Degree 1, MiB | Degree 2, MiB | Ratio |\n|---|---|---|---|---|")
    for engine in ("fsdp", "megatron"):
        for name, lora in ADAPTERS.items():
            trial = Trial(scratch, model, "unused", lora=lora, strategy={"type": engine})
            whole, split = (
                max(each.peak for each in on_ranks(trial, degree, activation_bytes, LONG, strategy=settings))
                for degree, settings in ((1, {}), (2, {"parallelism": {"context": 2}}))
            )
            print(
                f"| `{engine}` | {name} | {whole / 2**20:.0f} | {split / 2**20:.0f} | {split / whole:.2f} |", flush=True
            )


def main() -> None:
    parts = {"checkpointing": checkpointing, "context": context}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
    parser.add_argument("--tokens", type=int, default=1024, help=f"in the micro-batch, in rows of {ROW}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}")
    arguments = parser.parse_args()
    warm_up()
    with TemporaryDirectory() as scratch:
        for part in arguments.parts or parts:
            parts[part](Path(scratch), arguments)
            print()


if __name__ == "__main__":
    main()
