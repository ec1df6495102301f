"""What a replica does around vLLM: its refusals, its launcher and its exports. None of this needs vLLM itself."""

import asyncio
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from finetune_api.rollout_pods import VLLM_COMMAND, VLLM_FOLDER
from finetune_worker.models.files import locate
from finetune_worker.models.model_spec import ModelSpec
from finetune_worker.replica.vllm_process import Launcher, explain_exit
from finetune_worker.rollout.vllm_limits import InvalidRollouts, rank_limit, require_vllm_loads
from finetune_worker.storage.paths import Inputs
from tests.support.models import EXPERTS, save_adapter
from tests.support.policy_trainer import PolicyTrainer, replicas_of
from tests.support.replicas import REPLICA_MODULE
from tests.support.trial import Trial
from tests.support.waiting import wait_for

pytestmark = pytest.mark.preload(REPLICA_MODULE)

GRPO = {"method": "grpo", "grpo": {"rewards": [{"name": "none", "source": "def reward(): return 0"}]}}
VLLM = {"engine": "vllm", "replicas": 1}
ATTENTION = {"targets": ["q_proj", "v_proj"]}


def checked(folder, is_fp32_on_gpu=False, /, **settings):
    spec = Trial("unused", folder, "rows.jsonl", **GRPO, rollouts=VLLM).spec(**settings)
    model_spec = ModelSpec(spec, locate(spec.model, Inputs("/", None)))
    require_vllm_loads(spec, model_spec.outline, model_spec.lora, is_fp32_on_gpu)
    return model_spec


@pytest.mark.parametrize(
    ("family", "settings", "named"),
    [
        ("llama", {"lora": {"alsoTrain": ["norm"]}}, "trained whole (lora.alsoTrain)"),
        ("llama", {"lora": {"rank": 513}}, "rank 513 (lora.rank)"),
        ("llama", {"lora": {}, "model": {"quantization": "nf4"}}, "model.quantization: nf4"),
        ("llama", {"rollouts": {"tensorParallel": 3}}, "4 attention heads by rollouts.tensorParallel: 3"),
        ("qwen3_moe", {"lora": {}}, "on the experts"),
    ],
)
def test_what_vllm_cannot_load_is_refused_by_name_and_only_for_vllm(tiny_model, family, settings, named):
    folder = tiny_model(family, **(EXPERTS if family == "qwen3_moe" else {}))
    with pytest.raises(InvalidRollouts, match=f"{re.escape(named)}.*rollouts.engine: builtin"):
        checked(folder, **settings)
    checked(folder, **settings | {"rollouts": {"engine": "builtin"}})


def test_only_an_adapter_is_refused_in_fp32_on_a_gpu(tiny_model):
    checked(tiny_model(), True)
    with pytest.raises(InvalidRollouts, match=r"strategy\.precision"):
        checked(tiny_model(), True, lora={})


def test_a_continued_adapter_is_named_and_its_highest_rank_counts(tiny_model, tmp_path):
    ranked = save_adapter(tmp_path / "ranked", tiny_model(), rank_pattern={"v_proj": 17})
    model_spec = checked(tiny_model(), model={"adapter": {"path": str(ranked)}})
    assert rank_limit(model_spec.lora, model_spec.outline) == 32
    whole = save_adapter(tmp_path / "whole", tiny_model(), modules_to_save=["norm"])
    with pytest.raises(InvalidRollouts, match=r"\(model\.adapter\)"):
        checked(tiny_model(), model={"adapter": {"path": str(whole)}})


@pytest.mark.parametrize(
    ("code", "output", "is_starting", "kind", "message"),
    [
        (
            1,
            ["(Engine) ERROR ValueError: X does not support LoRA", "RuntimeError: init"],
            True,
            "Invalid",
            "support LoRA",
        ),
        (2, ["vllm: error: unrecognized arguments: --x"], True, "Invalid", "unrecognized arguments"),
        (1, ["ValueError: Free memory on device cuda:0 is less than desired"], True, "Failed", "Free memory"),
        (1, ["RuntimeError: No CUDA GPUs are available"], True, "Failed", "code 1. RuntimeError: No CUDA"),
        (1, ["python: No module named vllm", ""], True, "Failed", "code 1. python: No module named vllm"),
        (1, ["ValueError: late"], False, "Failed", "code 1"),
        (-9, ["ValueError: early"], True, "Failed", "signal 9"),
        (None, [], True, "Failed", "container has ended"),
    ],
)
def test_only_a_refusal_at_the_start_fails_the_job(code, output, is_starting, kind, message):
    outcome = explain_exit(code, output, is_starting).outcome()
    assert outcome.kind == kind
    assert message in outcome.message


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.slow
def test_the_containers_command_starts_and_ends_vllm_as_it_is_asked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("x")
    variables = {"FINETUNE_VLLM_COMMAND": "sh -c", "FINETUNE_VLLM_ARGS": "'from user'", "OWN": "user", "FIXED": "user"}
    command = [word.replace(VLLM_FOLDER, str(folder)) for word in VLLM_COMMAND]
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"

    async def scenario(container):
        launcher = Launcher(folder, folder)
        script = 'sleep 600 & echo "$! $0, $OWN $DEFAULT $FIXED"; wait'
        first = await launcher.start([script], {"FIXED": "ours"}, {"OWN": "ours", "DEFAULT": "ours"})
        child, _, said = (await asyncio.to_thread(container.stdout.readline)).strip().partition(" ")
        assert said == "from user, user ours ours"
        first.stop()
        second = await launcher.start(["echo ValueError: no such model; exit 1"], {}, {})
        await asyncio.to_thread(wait_for, lambda: not is_running(child), "the end of vLLM's child")
        with pytest.raises(InvalidRollouts, match="no such model"):
            await asyncio.to_thread(wait_for, lambda: second.require_running(is_starting=True), "vLLM's exit")

    with subprocess.Popen(command, env=variables | {"PATH": path}, stdout=subprocess.PIPE, text=True) as container:
        try:
            asyncio.run(scenario(container))
        finally:
            container.terminate()


@pytest.mark.matrix
def test_a_missing_vllm_is_named(make_trial):
    trial = make_trial(**GRPO, rollouts=VLLM)
    trial.environment["FINETUNE_VLLM_COMMAND"] = "no-such-vllm"
    with replicas_of(trial) as replicas, PolicyTrainer(trial).talking_to(replicas) as trainer:
        trainer.publish(0)
        with pytest.raises(InvalidRollouts, match=r"vLLM cannot be started.*no-such-vllm.*FINETUNE_VLLM_COMMAND"):
            trainer.sample(0)


@pytest.mark.matrix
@pytest.mark.parametrize(("lora", "killed"), [(ATTENTION, "vllm"), (None, "replica")], ids=["lora", "full"])
def test_vllm_gets_each_version_as_a_folder_and_lives_as_long_as_its_replica(make_trial, lora, killed):
    trial = make_trial(**GRPO, rollouts=VLLM, lora=lora)
    trial.environment["FINETUNE_VLLM_COMMAND"] = shlex.join([sys.executable, "-m", "tests.support.vllm_stand_in"])
    with replicas_of(trial) as replicas, PolicyTrainer(trial).talking_to(replicas) as trainer:
        for step in range(3):
            trainer.publish(step)
            assert trainer.gap(step, trainer.sample(step)) < 1e-4
        (replica,), (pid,) = replicas.running, re.findall(r"stand-in is process (\d+)", replicas.log)
        folder = Path(Path(f"/proc/{pid}/cmdline").read_text().split("\0--uds\0")[1].split("\0")[0]).parent
        wait_for(lambda: len(list(folder.glob("versions/*"))) == 1, "the removal of old versions")
        if killed == "vllm":
            os.kill(int(pid), signal.SIGKILL)
            outcome = wait_for(lambda: replica.report().outcome, "the replica's outcome")
            assert (outcome.kind, outcome.message) == ("Failed", "vLLM was killed by signal 9.")
            replica.process.join()
            assert replica.process.exitcode == 1
        else:
            replica.kill()
        wait_for(lambda: not is_running(pid) and not folder.exists(), "the end of vLLM and its folder")
