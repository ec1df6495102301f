"""The soak on two real kubelets. An engine's jobs run side by side, so that their waits overlap."""

import json
import random
import re
import shutil
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.soak import agents
from benchmarks.soak.cluster_faults import FAULTS, SAVE_STEPS, StruckJob
from finetune_worker.agent.fork_server import warm_up
from tests.support.cluster.fixtures import jailed_cluster
from tests.support.cluster_job import ClusterJob, curve
from tests.support.models import chats, pairs, prompts, save_tiny_model, write_rows
from tests.support.ratings import ratings
from tests.support.trial import Trial

ENGINES = {
    "ddp": {},
    "fsdp": {"parallelism": {"context": 2}, "activationCheckpointing": "selective"},
    "deepspeed": {"deepspeed": {"stage": 3}},
    "megatron": {"parallelism": {"tensor": 2}},
    "megatron-fsdp": {},
}
ROWS = {"sft": chats, "dpo": pairs, "kto": ratings, "grpo": prompts, "distill": prompts}
REWARD = {"name": "long", "source": "def reward(completion):\n    return len(completion)"}
SAMPLING = {"generations": 2, "maxNewTokens": 3}
BLOCKS = {"grpo": {**SAMPLING, "rewards": [REWARD]}, "distill": {**SAMPLING, "teacher": {"path": "teacher"}}}
# The learning rate does not depend on the run's length, so a job can go on for as long as its faults take.
TRAINING = {"maxSteps": 10**6, "batchSize": 3, "learningRate": 1e-4, "schedule": "constant"}
# Slow steps leave the cores to the pods that are starting, and the undisturbed run few steps to do.
PACE = {"on": r"training step \d+", "do": 0.3}
# A rank imports its engine in every attempt, which would take most of the soak's time. Here the fork server does.
PRELOAD = """
import multiprocessing.forkserver as server
_set_preload = server.set_forkserver_preload
server.set_forkserver_preload = lambda modules: _set_preload([*modules, {module!r}])
"""


def module_of(engine: str) -> str:
    return f"finetune_worker.strategies.{engine.replace('-', '_')}"


def last_checkpoint(run_folder: Path) -> dict:
    """The checksums of every shard of the weights and of Adam's moments."""
    tensors = json.loads(max(run_folder.glob("checkpoints/*/manifest.json")).read_text())["tensors"]
    return {name: sorted((box["offsets"], box["checksum"]) for box in each["boxes"]) for name, each in tensors.items()}


def soak_job(cluster, scratch: Path, engine: str, method: str, count: int, seed: int) -> tuple[StruckJob, dict]:
    spec = {
        "method": method,
        "training": TRAINING,
        "strategy": {"type": engine, "precision": "fp32", **ENGINES[engine]},
    }
    spec |= {method: BLOCKS[method]} if method in BLOCKS else {}
    job = ClusterJob(cluster)
    job.claim.put(scratch / "model", "base")
    job.claim.put(scratch / "teacher", "teacher")
    job.claim.put(scratch / f"{method}.jsonl", "chats.jsonl")
    job.sabotage(PACE)
    preload = PRELOAD.format(module=module_of(engine))
    job.claim.execute("sh", "-c", 'printf %s "$0" >> /storage/hooks/sitecustomize.py', preload)
    # Only the dpo jobs hand over, so that every engine meets evictions in both ways.
    handover = {"handoverSeconds": 10} if method == "dpo" else {}
    job.apply(
        **spec,
        workers={"nodes": 2},
        checkpoint={"everySteps": SAVE_STEPS, "keep": 3},
        failurePolicy={"hangTimeoutSeconds": 20, "gracePeriodSeconds": 20, "maxFailures": 10, **handover},
    )
    draw = random.Random(f"{seed} {engine} {method}")
    struck = StruckJob(job, draw)
    for number, fault in enumerate(draw.choices(list(FAULTS), list(FAULTS.values()), k=count), start=1):
        struck.strike(fault)
        print(f"{time.strftime('%X')} {engine} {method} {number}: {fault}", file=sys.stderr, flush=True)
    struck.suspend()
    return struck, spec


def compare(struck: StruckJob, spec: dict, scratch: Path) -> str:
    """Raises unless the job equals an undisturbed run of as many steps. Returns its cells of the table."""
    status, metrics, folder = struck.job.status, struck.job.metrics, struck.run_folder
    steps = status["checkpoint"]["step"]
    calm = Trial(scratch / struck.job.namespace, scratch / "model", scratch / f"{spec['method']}.jsonl", **spec)
    shutil.copytree(scratch / "teacher", calm.storage / "teacher")
    calm.finish(2, training={"maxSteps": steps})
    assert [line["step"] for line in metrics] == list(range(1, steps + 1)), (steps, metrics[-1])
    assert curve(metrics) == calm.curve, "The losses differ."
    assert last_checkpoint(folder) == last_checkpoint(calm.folder), "The weights or the moments differ."
    # No fault makes a rank raise or abort, so one that did has met a defect.
    crashes = [text for path in folder.glob("logs/*") if re.search("Traceback|Fatal Python", text := path.read_text())]
    assert not crashes, crashes[0]
    counts = (status[name] for name in ("attempt", "preemptions", "failures"))
    return " | ".join(map(str, (len(struck.faults), *counts, steps)))


def soak(engines: list[str], methods: list[str], count: int, seed: int) -> None:
    warm_up("tests.support.trial_rank", *map(module_of, engines))
    began, faults = time.monotonic(), Counter()
    print("| Engine | Method | Faults | Attempts | Preemptions | Failures | Steps |", "|---" * 7 + "|", sep="\n")
    with TemporaryDirectory() as name, jailed_cluster(scratch := Path(name)) as cluster:
        cluster.install_operator()
        save_tiny_model(scratch / "model", attention_dropout=0.1)
        save_tiny_model(scratch / "teacher", seed=1)
        for method in methods:
            write_rows(scratch / f"{method}.jsonl", ROWS[method](103))
        for engine in engines:
            with ThreadPoolExecutor(len(methods)) as pool:
                jobs = [pool.submit(soak_job, cluster, scratch, engine, method, count, seed) for method in methods]
            for struck, spec in (job.result() for job in jobs):
                print(f"| {engine} | {spec['method']} | {compare(struck, spec, scratch)} |", flush=True)
                faults.update(struck.faults)
                cluster.delete_namespace(struck.job.namespace)
    print(*(f"{count} x {fault}" for fault, count in faults.most_common()), sep="\n")
    print(f"{faults.total()} faults in {time.monotonic() - began:.0f} s: losses, weights and moments are the same.")


def soak_agent(count: int, seed: int) -> None:
    with TemporaryDirectory() as name, jailed_cluster(scratch := Path(name)) as cluster:
        cluster.install_operator()
        save_tiny_model(scratch / "model")
        faults = Counter(agents.soak(cluster, scratch, count, seed))
    print(*(f"{count} x {fault}" for fault, count in faults.most_common()), sep="\n")
