"""An engine scores with the reference model's weights between steps, and neither training nor a save notices."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM

from finetune_worker.checkpoint.live_state import LiveState
from finetune_worker.common.errors import InvalidStrategy
from finetune_worker.common.launch import DRAIN
from finetune_worker.rollout.reference import EngineReference
from finetune_worker.strategies.base import Strategy
from tests.simulated_cuda.strategies import DDP, fsdp, megatron, megatron_fsdp, zero
from tests.simulated_cuda.test_methods import GRPO
from tests.support.cases import ENGINE_MODULES, first_of_kind, in_matrix
from tests.support.engines import build, on_ranks, runs_on_ranks
from tests.support.models import EXPERTS, prompts, write_rows
from tests.support.moving_state import IDS, ROWS, Saver, digest, train_step

TEMPERATURE = 0.7
LLAMA, MOE = ("llama", {}), ("qwen3_moe", EXPERTS)
BF16, LORA = {"precision": "bf16"}, {"rank": 2, "dropout": 0.2}


def three_steps(spec, group, scores):
    """Returns all that training computed, and before each step the reference's log-probabilities by sequence."""
    strategy = build(spec, group, tokens=16, temperature=TEMPERATURE)
    reference, saver = EngineReference(strategy) if scores else None, Saver(strategy)
    trained, scored = [], []
    for step in range(3):
        state, batches = digest(strategy.state()), strategy.micro_batches(ROWS)
        if scores:
            scored.append(by_sequence(batches, reference.log_probs(batches, pause=saver.look)))
            assert saver.take_found() == {state} == {digest(strategy.state())}
        trained.append(train_step(strategy, step))
    return [*trained, digest(strategy.state())], scored


def by_sequence(batches, log_probs):
    return {
        number: own.cpu()[batch.owners == index].tolist()
        for batch, own in zip(batches, log_probs, strict=True)
        if own is not None and batch.weight
        for index, number in enumerate(batch.numbers.tolist())
    }


@torch.no_grad()
def assert_scores_as_the_base_and_leaves_no_trace(trial, base, ranks, tolerance):
    model = AutoModelForCausalLM.from_pretrained(base)
    expected = [
        (model(torch.tensor([ids])).logits[0, :-1] / TEMPERATURE).log_softmax(1)[range(len(ids) - 1), ids[1:]].tolist()
        for ids in IDS
    ]
    with_it, without = (on_ranks(trial, ranks, three_steps, scores) for scores in (True, False))
    for _, (first, *later) in with_it:
        assert all(each == first for each in later)
    found = {number: values for _, scored in with_it for number, values in scored[-1].items()}
    for number, values in enumerate(expected):
        assert found[number] == pytest.approx(values, abs=tolerance)
    assert [trained for trained, _ in with_it] == [trained for trained, _ in without]


@pytest.mark.preload(*ENGINE_MODULES)
@pytest.mark.parametrize(
    ("model", "lora", "strategy", "ranks"),
    [
        first_of_kind(MOE, {"rank": 2}, megatron(pipeline=2), 2, id="megatron-pipeline-experts"),
        in_matrix(LLAMA, LORA, DDP, 2, id="ddp"),
        in_matrix(LLAMA, None, fsdp(), 2, id="fsdp"),
        in_matrix(LLAMA, LORA, fsdp("grad-op") | BF16, 2, id="fsdp-grad-op"),
        in_matrix(LLAMA, None, zero(1) | BF16, 2, id="zero-1"),
        in_matrix(LLAMA, LORA, zero(2), 2, id="zero-2"),
        in_matrix(LLAMA, None, zero(3) | BF16, 2, id="zero-3"),
        in_matrix(LLAMA, None, megatron(tensor=2) | BF16, 2, id="megatron-tensor"),
        in_matrix(MOE, {"rank": 2}, megatron(tensor=2, expert=2), 4, id="megatron-tensor-expert-data"),
        in_matrix(LLAMA, None, megatron_fsdp() | BF16, 2, id="megatron-fsdp"),
        in_matrix(LLAMA, LORA, megatron_fsdp("grad-op"), 2, id="megatron-fsdp-grad-op"),
        in_matrix(LLAMA, None, megatron_fsdp("none") | BF16, 2, id="megatron-fsdp-none"),
    ],
)
def test_the_reference_stays_the_base_while_the_policy_trains(make_trial, tiny_model, model, lora, strategy, ranks):
    base = tiny_model(model[0], **model[1])
    trial = make_trial(base, lora=lora, strategy=strategy)
    assert_scores_as_the_base_and_leaves_no_trace(trial, base, ranks, 0.1 if "precision" in strategy else 1e-4)


@pytest.mark.simulated_cuda
@pytest.mark.matrix
@pytest.mark.parametrize(
    "strategy",
    [DDP, fsdp(), fsdp(offload="all"), zero(2), zero(3, offload="all"), megatron(offload="optimizer"), megatron_fsdp()],
    ids=["ddp", "fsdp", "fsdp-offload", "zero-2", "zero-3-offload", "megatron-offload", "megatron-fsdp"],
)
def test_the_reference_scores_on_simulated_gpus(make_trial, tiny_model, strategy):
    base = tiny_model("llama")
    trial = make_trial(base, simulated_cuda=True, strategy=strategy | BF16)
    assert_scores_as_the_base_and_leaves_no_trace(trial, base, 2, tolerance=0.1)


@pytest.mark.matrix
@pytest.mark.preload(*ENGINE_MODULES)
def test_megatron_trains_a_lora_on_experts_with_a_replica_through_a_stop_in_mid_swap(make_trial, tiny_model, tmp_path):
    """It has to equal an undisturbed run whose ranks hold a whole policy and a whole reference model."""
    base, rows = tiny_model(MOE[0], **MOE[1]), write_rows(tmp_path / "prompts.jsonl", prompts(6))
    training = {"maxSteps": 4, "batchSize": 2, "learningRate": 0.02}
    trial, with_copies = (
        make_trial(base, rows, method="grpo", grpo=GRPO, lora={"rank": 2}, training=training, **how)
        for how in ({"strategy": megatron(tensor=2, expert=2), "rollouts": {"replicas": 1}}, {"strategy": DDP})
    )
    trial.sabotage({"on": "scoring with the reference model", "time": 3, "do": {"blockAfterSignal": DRAIN}})
    with trial.keeping_replicas():
        assert trial.attempt(2).outcome.kind == "Stopped"
        trial.sabotage()
        assert trial.finish(2).report.resumption.step == 2
    with_copies.finish()
    for name in ("kl", "gradNorm"):
        found, expected = ([line[name] for line in run.metrics] for run in (trial, with_copies))
        assert found == pytest.approx(expected, rel=1e-3, abs=1e-7)
        assert found[-1] > 1e-4


@runs_on_ranks()
def test_after_an_error_in_scoring_a_save_finds_the_policy(spec, group):
    def fail():
        raise ConnectionError("A peer has gone.")

    strategy = build(spec, group)
    reference = EngineReference(strategy)
    train_step(strategy, 0)
    state = digest(strategy.state())
    with pytest.raises(ConnectionError):
        reference.log_probs(strategy.micro_batches(ROWS), pause=fail)
    with strategy.live_state.reading() as shards:
        assert digest(shards) == state


@runs_on_ranks()
def test_an_engine_of_the_first_release_is_refused_by_name(spec, group):
    strategy = build(spec, group)
    type(strategy).weights_changed = Strategy.weights_changed
    with pytest.raises(InvalidStrategy, match=r"strategy\.type ddp cannot swap .* rollouts\.replicas"):
        EngineReference(strategy)


def test_the_state_stays_where_it_is_until_its_readers_have_finished():
    state, events, is_waiting = LiveState(lambda: ["engine"]), [], threading.Event()
    wait = state._changed.wait
    state._changed.wait = lambda timeout: (is_waiting.set(), wait(timeout))

    def move():
        state.switch_to(["host"])
        events.append("moved")
        is_waiting.set()

    with ThreadPoolExecutor(1) as thread, state.reading() as first:
        thread.submit(move)
        is_waiting.wait()
        # A survivor's lone save begins while the group's is stuck, and must not queue behind the move.
        with state.reading() as second:
            events += [*first, *second]
    with state.reading() as last:
        assert [*events, *last] == ["engine", "engine", "moved", "host"]
