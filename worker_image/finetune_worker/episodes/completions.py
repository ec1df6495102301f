"""The simplest episode, which is one completion of the row's prompt."""

from typing import Any

from finetune_worker.episodes.tasks import Task
from finetune_worker.inference.base import TokenRequest, Tokens
from finetune_worker.run.episodes import NO_LABEL, SampledSequence
from finetune_worker.serving.chat_format import ChatFormat


class Completions:
    def __init__(self, chat: ChatFormat, max_new_tokens: int, longest_sequence: int, temperature: float) -> None:
        self._chat, self._stop_ids = chat, frozenset(chat.stop_ids)
        self._max_new_tokens, self._longest_sequence, self._temperature = max_new_tokens, longest_sequence, temperature

    def request(self, task: Task) -> TokenRequest:
        prompt = task.row.prompt_ids
        limit = min(self._max_new_tokens, self._longest_sequence - len(prompt))
        return TokenRequest(prompt, limit, task.seed, self._stop_ids, self._temperature)

    def recording(self, task: Task, sampled: Tokens) -> dict[str, Any]:
        """Returns the fields of the episode that come from the model."""
        row, ids = task.row, sampled.ids
        has_stopped = ids[-1] in self._stop_ids
        said = ids[:-1] if has_stopped else ids
        context, answer = row.messages, self._chat.answer(ids, row.prompt_ids, row.tools)
        if context and context[-1].get("role") == "assistant":
            # The prompt has the start of the answer.
            *context, begun = context
            answer = {**begun, "content": f"{begun.get('content')}{self._decode(said, with_special_tokens=False)}"}
        labels = [NO_LABEL] * len(row.prompt_ids) + ids
        return {
            "messages": [*context, answer],
            "prompt_length": len(context),
            "sequences": [SampledSequence(ids=row.prompt_ids + ids, labels=labels, log_probs=sampled.logprobs)],
            "completion": self._decode(said, with_special_tokens=False),
            "raw_completion": self._decode(said, with_special_tokens=True),
            "completion_ids": ids,
            "completions": 1,
            "cut_off": int(not has_stopped),
        }

    def _decode(self, ids: list[int], with_special_tokens: bool) -> str:
        skips = not with_special_tokens
        return self._chat.tokenizer.decode(ids, skip_special_tokens=skips, clean_up_tokenization_spaces=False)
