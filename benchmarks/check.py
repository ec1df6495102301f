"""How long `finetune check` takes on a small file, and to report a wrong column, beside a script of the libraries.

python -m benchmarks.check [--rounds 3] [--other /another/checkout/.venv/bin/finetune]

The peer does the least that any check with an estimate of memory would: it imports transformers and PEFT as usual,
loads the tokenizer, and builds the model and its adapter without weights.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

JOB = Path(__file__).parents[1] / "examples/quickstart.yaml"
PEER = """
import sys, torch
sys.modules["bitsandbytes"] = None
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
name = "HuggingFaceTB/SmolLM2-135M-Instruct"
AutoTokenizer.from_pretrained(name)("Who are you?")
with torch.device("meta"):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))
    get_peft_model(model, LoraConfig(target_modules="all-linear"))
"""
CASES = {
    "check": ([], 0),
    "check for GPUs": (["--set", "workers.resources={limits: {nvidia.com/gpu: 1}}"], 0),
    "a wrong column": (["--set", "data.train.0.columns.messages=mesages"], 1),
}


def measure(command: list[str], exit_code: int) -> tuple[float, float, str]:
    """Returns the seconds, the CPU seconds and the output."""
    before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    # The model's files are in the cache by now, and a look at the Hub would time the network.
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    seconds, after = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
    if result.returncode != exit_code:
        raise SystemExit(f"{command[0]} exited with {result.returncode}:\n{result.stderr}")
    return seconds, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, result.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--other", help="Another version's `finetune`, to time too and to compare the output with.")
    options = parser.parse_args()
    ours = str(Path(sys.executable).with_name("finetune"))
    subprocess.run([ours, "check", JOB], check=True, capture_output=True)

    commands = {"the peer": ([sys.executable, "-c", PEER], 0)}
    for name, (arguments, code) in CASES.items():
        for suffix, program in {"": ours, **({", the other": options.other} if options.other else {})}.items():
            commands[name + suffix] = [program, "check", str(JOB), "-o", "json", *arguments], code
    # The commands take turns, so that a change in the machine's speed falls on all alike.
    rounds = [{name: measure(*command) for name, command in commands.items()} for _ in range(options.rounds)]
    medians = {name: [statistics.median(each[name][part] for each in rounds) for part in (0, 1)] for name in commands}

    print(f"{'':<28}{'Seconds':>9}{'CPU':>7}{'CPU / peer':>12}")
    for name, (seconds, cpu) in medians.items():
        print(f"{name:<28}{seconds:>9.2f}{cpu:>7.2f}{cpu / medians['the peer'][1]:>12.2f}")
    for name in CASES if options.other else ():
        other = f"{name}, the other"
        output = "the same" if rounds[0][name][2] == rounds[0][other][2] else "another"
        ratios = (f"{ours / theirs:.2f}" for ours, theirs in zip(medians[name], medians[other], strict=True))
        print(f"{name}: {' and '.join(ratios)} of the other's seconds and CPU seconds, with {output} output.")


if __name__ == "__main__":
    main()
