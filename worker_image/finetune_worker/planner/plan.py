"""Chooses what the job leaves to `auto`: the fastest settings that fit, and leaner ones after running out of memory."""

import math
from bisect import bisect_right
from dataclasses import dataclass, replace
from itertools import product

from finetune_api import how
from finetune_worker.planner.context_limits import context_degrees, require_splittable
from finetune_worker.planner.estimate import MemoryEstimate, Topology, estimate
from finetune_worker.planner.hardware import Hardware
from finetune_worker.planner.sizes import UNLIMITED, JobSizes
from finetune_worker.planner.spare_memory import Kept, kept_whole

# Larger micro-batches are hardly faster.
_MOST_TOKENS = {"cpu": 640, "cuda": 16384}
# Below this micro-batch size, activation checkpointing is the faster way to save memory.
_EFFICIENT_TOKENS = {"cpu": 160, "cuda": 2048}
_FEWEST_TOKENS = 64
# The rest of the memory is left for the estimate's error, and for what the allocator wastes.
_USABLE = 0.8
# A step down frees at least this share of what can be freed, so that few attempts are spent on it.
_STEP_DOWN_SHARE = 0.3
# An agent's sequences are planned for in steps of this many tokens.
_LENGTH_STEP = 256


@dataclass(frozen=True)
class Candidate:
    settings: how.Strategy
    estimate: MemoryEstimate

    @property
    def memory(self) -> int:
        return self.estimate.total


@dataclass(frozen=True)
class Plan:
    # These settings have no `auto` left.
    settings: how.Strategy
    estimate: MemoryEstimate
    reason: str
    fits: bool
    can_step_down: bool
    keeps_whole_gradients: bool
    keeps_whole_weights: bool
    offloads_for_sampler: bool = True
    # Says so, if an agent's episodes may grow longer than what fits.
    warning: str | None = None


def plan(given: how.Strategy, sizes: JobSizes, ranks: Topology, hardware: Hardware, step_downs: int = 0) -> Plan:
    require_splittable(given.parallelism, sizes, ranks.count)
    choose = _plan_for_episodes if sizes.episodes_at_once else _plan
    found = choose(given, sizes, ranks, hardware, step_downs)
    # A smaller cache only slows the sampler, but a host that runs out of memory kills the rank.
    if (
        found.estimate.offloaded_for_sampler
        and found.estimate.host_memory > (hardware.host_memory or math.inf) * _USABLE
    ):
        return choose(given, replace(sizes, offloads_for_sampler=False), ranks, hardware, step_downs)
    return found


def _plan_for_episodes(
    given: how.Strategy, sizes: JobSizes, ranks: Topology, hardware: Hardware, step_downs: int
) -> Plan:
    """Plans for sequences that fill the context, or else for the longest that fit. The context stays as it is."""
    context = sizes.longest_sequence
    lengths = range(min(context, _LENGTH_STEP), context + _LENGTH_STEP, _LENGTH_STEP)
    # The precision changes the loss, so it must not give way to a length that no episode may ever reach.
    precision = _plan(given, sizes.with_episodes_of(lengths[0]), ranks, hardware, 0).settings.precision
    given = given.model_copy(update={"precision": precision})

    def least_memory(length: int) -> int:
        of_length = sizes.with_episodes_of(min(length, context))
        return _leanest(_candidates(given, precision, of_length, ranks, hardware)).memory

    fitting = bisect_right(lengths, (hardware.memory or math.inf) * _USABLE, key=least_memory)
    length = min(context, lengths[max(0, fitting - 1)])
    found = _plan(given, sizes.with_episodes_of(length), ranks, hardware, step_downs)
    found = replace(found, reason=f"{found.reason} That is for episodes of up to {length:,} tokens.")
    if length == context or not found.fits:
        return found
    growth = "without limit" if context == UNLIMITED else f"to {context:,} tokens"
    warning = (
        f"An episode may grow {growth}, but a rank has memory for only about {length:,}. To give the agent a full "
        f"context instead of running out of memory, set data.maxLength to {length} or less."
    )
    return replace(found, warning=warning)


def _plan(given: how.Strategy, sizes: JobSizes, ranks: Topology, hardware: Hardware, step_downs: int) -> Plan:
    memory = math.inf if hardware.memory is None else hardware.memory
    room = memory * _USABLE
    by_precision = [_candidates(given, precision, sizes, ranks, hardware) for precision in _precisions(given, hardware)]
    # A step down never changes the precision, which would change the loss.
    candidates = next((each for each in by_precision if _leanest(each).memory <= memory), by_precision[0])
    # Sequences are split over ranks only when nothing else is left.
    unsplit = [each for each in candidates if each.settings.parallelism == given.parallelism]
    allowed = unsplit if _leanest(unsplit).memory <= memory else candidates
    first = chosen = next((candidate for candidate in allowed if candidate.memory <= room), _leanest(allowed))
    for _ in range(step_downs):
        chosen = _step_down(chosen, unsplit) or _step_down(chosen, candidates) or chosen

    fastest = by_precision[0][0]
    if chosen is not first:
        why = f"after running out of memory with {'the first choice' if step_downs == 1 else 'larger settings'}"
    elif chosen.memory > room:
        why = "since nothing that is left to auto takes less"
    elif chosen is fastest:
        why = "the fastest that the job allows"
    else:
        why = f"since {describe(fastest.settings)} would take {format_bytes(fastest.memory)}"
    limit = ""
    if hardware.memory is not None:
        limit = f" of the {format_bytes(hardware.memory)} that {hardware.limit_name} gives it"
    is_named, spare = given.type != "auto", room - chosen.memory
    kept = Kept() if step_downs else kept_whole(chosen.settings, is_named, sizes, ranks, hardware, spare)
    needed = replace(chosen.estimate, state=chosen.estimate.state + kept.extra_bytes)
    reason = f"{describe(chosen.settings)}: {why}. A rank takes up to about {format_bytes(needed.total)}{limit}."
    reason += " That includes keeping the layers gathered through a step." * kept.weights
    reason += _about_sampling(sizes, needed, fits=needed.total <= memory)
    host = hardware.host_memory or needed.host_memory
    if needed.host_memory > host:
        reason += (
            f" It also needs {format_bytes(needed.host_memory)} of host memory, and has {format_bytes(host)}. "
            "No setting that is left to auto helps with that: raise the memory in workers.resources, or add nodes."
        )
    return Plan(
        chosen.settings,
        needed,
        reason,
        fits=needed.total <= memory and needed.host_memory <= host,
        can_step_down=_step_down(chosen, candidates) is not None or kept.extra_bytes > 0,
        keeps_whole_gradients=kept.gradients,
        keeps_whole_weights=kept.weights,
        offloads_for_sampler=sizes.offloads_for_sampler,
    )


def _about_sampling(sizes: JobSizes, needed: MemoryEstimate, fits: bool) -> str:
    if not fits and sizes.needs.samples and needed.sampling:
        return (
            f" Of that, {format_bytes(needed.sampling)} is for sampling, which rollouts.replicas above 0 moves to "
            "pods of its own."
        )
    if needed.offloaded_for_sampler:
        return f" While it samples, {format_bytes(needed.offloaded_for_sampler)} of that waits in host memory."
    if not sizes.offloads_for_sampler:
        return " The optimizer's state stays on the GPU while it samples, since the host has too little memory for it."
    return ""


def describe(settings: how.Strategy) -> str:
    checkpointing = {"full": "and", "selective": "and selective"}.get(settings.activation_checkpointing, "and no")
    split = f"over {settings.parallelism.context} context-parallel ranks " if settings.parallelism.context > 1 else ""
    return (
        f"{settings.type} in {settings.precision} with micro-batches of {settings.micro_batch_tokens:,} tokens {split}"
        f"{checkpointing} activation checkpointing"
    )


def format_bytes(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.{0 if count >= 2**24 else 1}f} MiB"


def _precisions(given: how.Strategy, hardware: Hardware) -> list[str]:
    if given.precision != "auto":
        return [given.precision]
    return ["fp32", "bf16"] if hardware.device == "cpu" else ["bf16" if hardware.has_bf16 else "fp16"]


def _candidates(
    given: how.Strategy, precision: str, sizes: JobSizes, ranks: Topology, hardware: Hardware
) -> list[Candidate]:
    """Lists the settings that the job allows in this precision, from the fastest to the slowest."""
    degrees = [given.parallelism.context]
    if given.type == "auto" and degrees == [1]:
        # Ranks gain nothing from sharing a micro-batch that is no larger than each would like its own to be.
        most = sizes.longest_sequence * sizes.needs.together // _EFFICIENT_TOKENS[hardware.device]
        degrees += [each for each in context_degrees(given.parallelism, sizes, ranks.count) if 1 < each <= most]
    given = given.model_copy(update={"precision": precision})
    return [
        Candidate(settings, estimate(sizes, settings, ranks, hardware.device))
        for degree in degrees
        for settings in _settings_with_context(given, degree, sizes, ranks, hardware)
    ]


def _settings_with_context(
    given: how.Strategy, degree: int, sizes: JobSizes, ranks: Topology, hardware: Hardware
) -> list[how.Strategy]:
    engines = [given.type] if given.type != "auto" else ["ddp", "fsdp"][: ranks.count]
    checkpointing = [given.activation_checkpointing]
    if given.activation_checkpointing == "auto":
        checkpointing = ["none", "selective", "full"] if sizes.can_checkpoint else ["none"]
    most, efficient = _MOST_TOKENS[hardware.device], _EFFICIENT_TOKENS[hardware.device]
    halves = [(most >> times) * degree for times in range(most.bit_length()) if most >> times >= _FEWEST_TOKENS]
    counts = [given.micro_batch_tokens] if given.micro_batch_tokens else halves
    # Between the GPUs of one node, gathering weights costs less than computing anything twice.
    shards_cheaply = hardware.device == "cuda" and ranks.nodes == 1
    combinations = sorted(
        product(engines, checkpointing, counts),
        key=lambda combination: (
            combination[2] < efficient * degree,
            shards_cheaply * checkpointing.index(combination[1]),
        ),
    )
    fields = ("type", "activation_checkpointing", "micro_batch_tokens")
    given = given.model_copy(update={"parallelism": given.parallelism.model_copy(update={"context": degree})})
    return [given.model_copy(update=dict(zip(fields, combination, strict=True))) for combination in combinations]


def _leanest(candidates: list[Candidate]) -> Candidate:
    return min(candidates, key=lambda candidate: candidate.memory)


def _step_down(current: Candidate, candidates: list[Candidate]) -> Candidate | None:
    spare = current.memory - _leanest(candidates).memory
    return (
        next(candidate for candidate in candidates if candidate.memory <= current.memory - _STEP_DOWN_SHARE * spare)
        if spare > 0
        else None
    )
