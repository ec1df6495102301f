"""Finds the frozen models that score a policy's tokens, such as a teacher, and refuses one that cannot.

Each goes by the field of the spec that names it.
"""

from collections.abc import Iterable, Mapping

import torch

from finetune_api.how import Export
from finetune_api.spec import Spec
from finetune_worker.common.errors import InvalidModel
from finetune_worker.models import loaders
from finetune_worker.models.files import ModelFiles, locate
from finetune_worker.models.model_spec import ModelSpec
from finetune_worker.run.identity import Identity, PinnedModel
from finetune_worker.storage.paths import Inputs


def locate_all(spec: Spec, inputs: Inputs, run: Identity | None = None, weights: bool = True) -> dict[str, ModelFiles]:
    """A `run` goes on with the commits that it has resolved them to."""
    models, pins = spec.scoring_models, run.scoring_pins_for(spec) if run else {}
    return {field: locate(model, inputs, pins.get(field), weights, section=field) for field, model in models.items()}


def pins_of(located: Mapping[str, ModelFiles]) -> dict[str, PinnedModel] | None:
    pins = {
        field: PinnedModel(commit=files.commit, fingerprint=files.fingerprint()) for field, files in located.items()
    }
    return pins or None


def count_parameters(meta_models: Iterable[torch.nn.Module]) -> int:
    return sum(weight.numel() for model in meta_models for weight in model.parameters())


def model_specs(spec: Spec, located: Mapping[str, ModelFiles]) -> dict[str, ModelSpec]:
    plain = spec.model_copy(update={"lora": None, "output": Export()})
    return {
        field: ModelSpec(plain.model_copy(update={"model": model}), located[field], has_dropout=False)
        for field, model in spec.scoring_models.items()
    }


def require_able_to_score(located: Mapping[str, ModelFiles], policy: ModelFiles, longest_sequence: int) -> None:
    for field, files in located.items():
        try:
            problem = _other_vocabulary(files, policy) or _short_context(files, longest_sequence)
        except InvalidModel as error:
            if "trustRemoteCode" not in str(error):
                raise
            problem = "needs Python code of its own, and model.trustRemoteCode covers only the model that trains."
        if problem:
            raise InvalidModel(f"{field} {files.source} {problem}")


def _other_vocabulary(files: ModelFiles, policy: ModelFiles) -> str | None:
    own, wanted = (loaders.load_tokenizer(each).get_vocab() for each in (files, policy))
    # Further tokens do no harm, and some tokenizers' classes add their own to the same files.
    if differing := sorted(token for token, number in wanted.items() if own.get(token) != number):
        return (
            f"has another vocabulary than {policy.source}: the ids of {len(differing):,} tokens differ, such as "
            f"{differing[0]!r}. It has to score that model's tokens, so choose one with the same tokenizer."
        )
    own_size, wanted_size = (loaders.load_config(each).get_text_config().vocab_size for each in (files, policy))
    if own_size < wanted_size:
        return f"has a vocabulary of {own_size:,} embeddings, but {policy.source} may sample any of {wanted_size:,}."
    return None


def _short_context(files: ModelFiles, longest_sequence: int) -> str | None:
    if (context := loaders.context_length(loaders.load_config(files))) and context < longest_sequence:
        return (
            f"has only {context} positions, and a sequence may have {longest_sequence} tokens. "
            f"Set data.maxLength to {context} or less."
        )
    return None
