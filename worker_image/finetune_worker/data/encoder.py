"""Text to token ids, exactly as the tokenizer gives them, without encoding a chat's history again for each turn."""

import itertools
import re
from functools import lru_cache
from typing import Any

_CACHED_PIECES, _CACHED_CHARACTERS = 512, 20_000


def any_of(tokens: list[str]) -> re.Pattern[str]:
    """Prefers the longest, as tokenizers do. With no tokens it never matches."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # This call also turns off any truncation and padding that were saved with the tokenizer.
        first = tokenizer(".")["input_ids"][:1]
        # What a text starts with at inference, which for many tokenizers is a beginning-of-sequence token.
        self.start: list[int] = first if first == [tokenizer.bos_token_id] else []
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        splits_cleanly = self._backend is not None and not tokenizer.split_special_tokens
        self._boundaries = any_of(_boundary_tokens(tokenizer) if splits_cleanly else [])
        self._cached = lru_cache(_CACHED_PIECES)(self._encode_whole)

    def encode(self, text: str) -> list[int]:
        """A tokenizer cuts a text at its special tokens first, so each piece from one to the next stands alone."""
        cuts = [0, *(found.start() for found in self._boundaries.finditer(text)), len(text)]
        ids: list[int] = []
        for start, end in itertools.pairwise(cuts):
            if end > start:
                ids += (self._cached if end - start <= _CACHED_CHARACTERS else self._encode_whole)(text[start:end])
        return ids

    def _encode_whole(self, text: str) -> list[int]:
        if self._backend is None:
            return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return self._backend.encode(text, add_special_tokens=False).ids


def _boundary_tokens(tokenizer: Any) -> list[str]:
    """The special tokens that are matched whatever comes before them, and leave that as it is."""
    added = list(tokenizer.backend_tokenizer.get_added_tokens_decoder().values())
    everything = "\0".join(token.content for token in added)
    return [
        token.content
        for token in added
        if token.special
        and not (token.lstrip or token.normalized or token.single_word or token.content[0].isspace())
        and everything.count(token.content) == 1
    ]
