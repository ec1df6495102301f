"""Plain GRPO, with no agent, beside another checkout of this project in the same environment."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.speed import sides
from benchmarks.speed.beside import each_ratio, in_turns, ratios
from benchmarks.speed.work import Work, print_verdict
from tests.support.jobs import ROOT
from tests.support.models import save_tiny_model

_SOURCE_FOLDERS = ("client", "crds", "operator", "worker_image")
# Two runs of the same code differ by about this much.
_NOISE = 0.03


def _environment_of(checkout: Path) -> dict[str, str]:
    environment = {"PYTHONPATH": os.pathsep.join(str(checkout / folder) for folder in _SOURCE_FOLDERS)}
    command = [sys.executable, "-c", "import finetune_worker; print(finetune_worker.__file__)"]
    found = subprocess.check_output(command, env=os.environ | environment, text=True).strip()
    if not Path(found).is_relative_to(checkout / "worker_image"):
        sys.exit(f"The worker is imported from {found}, and not from {checkout}.")
    return environment


def checkout(work: Work, rounds: int) -> None:
    assert work.checkout
    environments = {"this": _environment_of(ROOT.resolve()), "other": _environment_of(work.checkout.resolve())}
    tiny = str(save_tiny_model(work.folder / "tiny-model", max_position_embeddings=2048))
    # With a tiny model, whatever a step costs besides the model shows.
    for name, own in ((work.model, work), ("A tiny model", replace(work, model=tiny, steps=20))):
        runners = {side: partial(sides.ours, own.for_grpo(), True, names) for side, names in environments.items()}
        this, other = in_turns(runners, rounds).values()
        if this[0].steps[0]["tokens"] != other[0].steps[0]["tokens"]:
            sys.exit("The two checkouts sampled different tokens, so they did not do the same work.")
        speeds = " and ".join(f"{median(run.tokens_per_second for run in side):,.0f}" for side in (this, other))
        print_verdict(
            f"{name}: {speeds} tokens/s here and in {work.checkout}, "
            f"a ratio of {ratios(this, other, 'tokens_per_second')}.",
            f"no slower, within {_NOISE:.0%}",
            median(each_ratio(this, other, "tokens_per_second")) >= 1 - _NOISE,
        )


PARTS = {"checkout": checkout}
