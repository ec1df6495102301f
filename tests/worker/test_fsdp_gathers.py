"""How often, and how early, fsdp gathers a layer's weights in a step of several micro-batches."""

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

from finetune_worker.data.rows import TokenSequence
from finetune_worker.methods.sft import loss_function
from finetune_worker.models.model_spec import decoder_layers
from tests.support.cases import in_matrix
from tests.support.engines import build, micro_batches_on_device, on_ranks
from tests.support.exports import save_multimodal_model
from tests.support.models import EXPERTS

pytestmark = pytest.mark.slow

ROWS = [[TokenSequence.of(list(range(start, start + 20)), [True] * 20)] for start in range(6)]
LAYERS, MICRO_BATCHES = 2, 3


class _Gathers(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, _types, arguments=(), options=None):
        self.count += operator.__name__.startswith("_allgather_base_")
        return operator(*arguments, **options or {})


def gathers_in_the_second_step(spec, group, has_room):
    strategy = build(spec, group, tokens=20, keeps_whole_weights=has_room)
    batches = micro_batches_on_device(strategy, ROWS)
    assert len(batches) == MICRO_BATCHES
    for _ in range(2):
        with _Gathers() as gathers:
            strategy.accumulate(batches, loss_function(ROWS))
            strategy.update(0.01, 1.0)
    return gathers.count


@pytest.mark.parametrize(
    ("sharding", "has_room", "gathers"),
    [
        ("full", True, LAYERS + 1),
        in_matrix("grad-op", False, LAYERS + 1, id="grad-op"),
        in_matrix("full", False, MICRO_BATCHES * (2 * LAYERS + 1), id="full-without-room"),
    ],
)
def test_a_layer_is_gathered_again_only_if_it_has_to_be_freed(make_trial, sharding, has_room, gathers):
    trial = make_trial(strategy={"type": "fsdp", "fsdp": {"sharding": sharding}})
    assert on_ranks(trial, 2, gathers_in_the_second_step, has_room) == [gathers] * 2


def gathers_begun_at_each_layer(spec, group):
    """Counts the gathers of a micro-batch that come before each layer's work, forward and then backward."""
    strategy, moments = build(spec, group), []

    def note_pass(_mlp, _inputs, output):
        moments.append(gathers.count)
        output.register_hook(lambda _: moments.append(gathers.count))

    for layer in decoder_layers(strategy._model):
        layer.mlp.register_forward_hook(note_pass)
    with _Gathers() as gathers:
        strategy.accumulate(micro_batches_on_device(strategy, ROWS), loss_function(ROWS))
    return moments


def test_the_next_layer_is_on_its_way_before_a_layer_runs(make_trial, tiny_model):
    trial = make_trial(tiny_model(num_hidden_layers=3), strategy={"type": "fsdp"})
    # The first is that of the weights outside the layers. The last layer of either pass has none to fetch.
    assert on_ranks(trial, 2, gathers_begun_at_each_layer) == [[3, 4, 4, 6, 7, 7]] * 2


@pytest.mark.matrix
def test_a_layer_that_the_model_skips_is_not_gathered(make_trial, tmp_path):
    trial = make_trial(save_multimodal_model(tmp_path / "base", "mllama"), strategy={"type": "fsdp"}, lora={})
    # Without pictures, only one of its two layers runs.
    assert on_ranks(trial, 2, gathers_in_the_second_step, True) == [2] * 2


def curves_with_and_without_room(spec, group):
    def step(strategy):
        loss = strategy.accumulate(micro_batches_on_device(strategy, ROWS), loss_function(ROWS))
        return loss.item(), strategy.update(0.01, 1.0)

    strategies = [build(spec, group, tokens=20, keeps_whole_weights=has_room) for has_room in (True, False)]
    return [[step(strategy) for _ in range(3)] for strategy in strategies]


@pytest.mark.parametrize(
    ("checkpointing", "lora"),
    [("none", None), in_matrix("selective", {}, id="selective-lora"), in_matrix("full", None, id="full")],
)
def test_keeping_the_layers_changes_no_bit(make_trial, tiny_model, checkpointing, lora):
    strategy = {"type": "fsdp", "activationCheckpointing": checkpointing}
    trial = make_trial(tiny_model("qwen3_moe", **EXPERTS), strategy=strategy, lora=lora)
    for kept, freed in on_ranks(trial, 2, curves_with_and_without_room):
        assert kept == freed


def test_a_job_with_memory_to_spare_keeps_its_layers_by_itself(make_trial):
    trial = make_trial(strategy={"type": "fsdp"}, training={"maxSteps": 1})
    trial.finish(2)
    assert "keeping the layers gathered" in trial.log
