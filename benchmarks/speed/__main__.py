"""Training speed and memory through `finetune run`, beside TRL on the same model, rows and supervised tokens.

It runs on a GPU if there is one. The sides take turns, and each ratio is the median of the rounds'.
"""

import argparse
import os
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.speed import alone, beside, checkouts, compiled, media, pictures, tools, waiting
from benchmarks.speed.photos import SMALL_PICTURE_MODEL
from benchmarks.speed.work import RANDOM_MODEL, SMALL_MODEL, Work, generate_rows, random_llama, source_of

USUAL_PARTS = {**beside.PARTS, **tools.PARTS, **waiting.PARTS, **pictures.PARTS, **media.PARTS}
PARTS = {**USUAL_PARTS, **alone.PARTS, **compiled.PARTS, **checkouts.PARTS}


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    choices = f"any of {', '.join(PARTS)}. Default: the first {len(USUAL_PARTS)}"
    parser.add_argument("parts", nargs="*", metavar="PART", help=choices)
    parser.add_argument("--data", type=Path, help="a file of rows. Default: generated ones")
    parser.add_argument("--pairs", type=Path, help="a file of preference data, for dpo. Default: generated rows")
    parser.add_argument("--model", default=RANDOM_MODEL if on_gpu else SMALL_MODEL, help="a Hub id or a folder")
    picture_model = RANDOM_MODEL if on_gpu else SMALL_PICTURE_MODEL
    parser.add_argument("--picture-model", default=picture_model, help="a Hub id or a folder, for the part `pictures`")
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="bf16" if on_gpu else "fp32")
    parser.add_argument("--steps", type=int, default=8 if on_gpu else 3, help="the first is not timed")
    parser.add_argument("--batch", type=int, default=64 if on_gpu else 8, help="rows in a step")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=4 if on_gpu else 1, help="of each rank, on both sides")
    parser.add_argument("--checkout", type=Path, help="another checkout of this project, for the part `checkout`")
    given = parser.parse_args()
    if unknown := set(given.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    if given.steps < 2:
        parser.error("--steps must be at least 2")
    if "checkout" in given.parts and not (given.checkout and (given.checkout / "worker_image").is_dir()):
        parser.error("the part `checkout` needs --checkout, with the folder of another checkout of this project")
    os.environ.update(OMP_NUM_THREADS=str(given.threads), HF_HUB_DISABLE_PROGRESS_BARS="1")
    torch.set_num_threads(given.threads)

    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        generated = generate_rows(folder / "rows.jsonl", 2 * given.steps * given.batch, words=80)
        model = random_llama(folder / "model") if given.model == RANDOM_MODEL else given.model
        source, pairs = source_of(given.data or generated), given.pairs or generated
        more = {"checkout": given.checkout, "picture_model": given.picture_model}
        work = Work(folder, model, source, given.steps, given.batch, given.precision, pairs, **more)
        device = torch.cuda.get_device_name() if on_gpu else f"CPU, {given.threads} thread(s)"
        print(f"{given.model} in {given.precision} on {device}. {given.steps} steps of {given.batch} rows.")
        for part in given.parts or USUAL_PARTS:
            print(f"\n## {part}\n", flush=True)
            PARTS[part](work, given.rounds)


main()
