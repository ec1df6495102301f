"""The README.md of an exported model: what it was made from, how, and how well it did."""

import json
from dataclasses import dataclass
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from finetune_api.methods import block_of
from finetune_api.status import DataCounts
from finetune_worker.models.files import ModelFiles
from finetune_worker.models.loaders import is_multimodal
from finetune_worker.models.model_spec import ModelSpec
from finetune_worker.run.identity import Identity
from finetune_worker.run.metrics import StepRecord

_AUTO_CLASS = "AutoModelForCausalLM"
_TEXT_TASK = "text-generation"
_NF4 = "These are the results of the adapter on the base in NF4. On unquantized weights, they differ somewhat."


def _has_no_text_class(config: Any) -> bool:
    return is_multimodal(config) and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING


@dataclass(frozen=True)
class ModelCard:
    run: Identity
    files: ModelFiles
    counts: DataCounts | None
    # The class of transformers that loads the base for an adapter, and any model that takes pictures or sound.
    base_class: str
    # The Hub's name for what the model does.
    task: str = _TEXT_TASK

    @classmethod
    def of(cls, run: Identity, model_spec: ModelSpec, counts: DataCounts | None) -> "ModelCard":
        if model_spec.takes_media or _has_no_text_class(model_spec.config):
            task = "image-text-to-text" if getattr(model_spec.config, "vision_config", None) else "audio-text-to-text"
            return cls(run, model_spec.files, counts, type(model_spec.outline).__name__, task)
        wrapper = model_spec.wrapper
        return cls(run, model_spec.files, counts, wrapper.class_name if wrapper else _AUTO_CLASS)

    def text(self, last: StepRecord | None, as_adapter: bool) -> str:
        tags: dict[str, object] = {"library_name": "peft" if as_adapter else "transformers", "pipeline_tag": self.task}
        # The Hub refuses a card whose base model is a folder.
        if bases := [each.source for each in (self.files, self.files.audio_encoder) if each and each.commit]:
            tags["base_model"] = bases if len(bases) > 1 else bases[0]
        kind = "A LoRA adapter" if as_adapter else "A fine-tuned model"
        parts = (
            "\n".join(["---", *(f"{name}: {json.dumps(value)}" for name, value in tags.items()), "---"]),
            f"# {kind}",
            "Trained with finetune-operator. The licences of the base model and of the data may apply to it.",
            "With `folder` as the path of this folder:",
            "\n".join(["```python", *self._snippet(as_adapter), "```"]),
            "## Results",
            *([_NF4] if self.run.spec["model"].get("quantization") == "nf4" else []),
            "\n".join(["| | |", "|---|---|", *(f"| {name} | {value} |" for name, value in self._figures(last))]),
            "## What was trained",
            # The settings are written as JSON, in which no name or path can end the block.
            f"```json\n{json.dumps(self._settings(), indent=2, ensure_ascii=False)}\n```",
        )
        return "\n\n".join(parts) + "\n"

    def _snippet(self, as_adapter: bool) -> list[str]:
        trust = ", trust_remote_code=True" if self.files.trusts_code else ""
        is_text = self.task == _TEXT_TASK
        imports = [] if is_text else ["AutoProcessor"]
        processor = [] if is_text else [f"processor = AutoProcessor.from_pretrained(folder{trust})"]
        if not as_adapter:
            whole_class = _AUTO_CLASS if is_text else self.base_class
            return [
                f"from transformers import {', '.join(sorted([whole_class, *imports]))}",
                "",
                f"model = {whole_class}.from_pretrained(folder{trust})",
                *processor,
            ]
        # The base is named here, because the path in adapter_config.json may exist only where the job ran.
        base = [f"base = {json.dumps(self.files.source, ensure_ascii=False)}"]
        if not self.files.commit:
            base.insert(0, "# The job read the base model from here. Give the folder that has your copy of it.")
        revision = f', revision="{self.files.commit}"' if self.files.commit else ""
        return [
            "from peft import PeftModel",
            f"from transformers import {', '.join(sorted([self.base_class, 'GenerationConfig', *imports]))}",
            "",
            *base,
            f"model = {self.base_class}.from_pretrained(base{revision}{trust})",
            "model = PeftModel.from_pretrained(model, folder)",
            "model.generation_config = GenerationConfig.from_pretrained(folder)  # PEFT keeps the base's stop tokens.",
            *processor,
        ]

    def _figures(self, last: StepRecord | None) -> list[tuple[str, object]]:
        figures: list[tuple[str, object]] = []
        if last:
            block = block_of(self.run.spec["method"])
            figures += [("Steps", last.step), ("Training loss at the last step", f"{last.loss:.4f}")]
            figures += [
                (name, format(value, shape))
                for name, value, shape in (
                    ("Mean reward at the last step", last.reward, ".4f"),
                    (f"Held-out {block.loss_name}", None if block.is_rewarded else last.eval_loss, ".4f"),
                    (f"Held-out {block.accuracy_name}", last.eval_accuracy, ".2%"),
                    ("Held-out reward", last.eval_reward, ".4f"),
                )
                if value is not None
            ]
            figures += [(f"Held-out `{name}`", f"{value:.4f}") for name, value in (last.eval_metrics or {}).items()]
        if counts := self.counts:
            rows = {
                "Training": counts.rows,
                "Held-out": counts.eval_rows,
                "Skipped": counts.skipped,
                "Truncated": counts.truncated,
            }
            figures += [(f"{name} rows", count) for name, count in rows.items() if count]
        return figures

    def _settings(self) -> dict[str, Any]:
        what = {name: value for name, value in self.run.spec.items() if name != "storage"}
        # The chat template is in the tokenizer's files.
        model = {name: value for name, value in what["model"].items() if name != "chatTemplate"}
        if (encoder := self.files.audio_encoder) and encoder.commit:
            model["audioEncoder"] = model["audioEncoder"] | {"revision": encoder.commit}
        for field, pin in (self.run.scoring_models or {}).items():
            method, _, name = field.partition(".")
            if pin.commit:
                what[method] = what[method] | {name: what[method][name] | {"revision": pin.commit}}
        return {"runId": self.run.run_id, **what, "model": model | {"revision": self.files.commit or model["revision"]}}
