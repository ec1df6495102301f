"""Turns token ids into text: all at once, as they are sampled, or each by itself."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any

# A decoder writes this for bytes that are no character, or not yet one.
_BROKEN = "\N{REPLACEMENT CHARACTER}"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# A byte-level vocabulary writes the printable bytes as themselves, and the others in order from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE}
_BYTES |= {chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)))}


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._backend = tokenizer, getattr(tokenizer, "backend_tokenizer", None)
        self.special: dict[int, str] = {
            index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special
        }
        # Some decoders drop the space that starts a text. After these tokens, they do not.
        self.any_text: list[int] = tokenizer.encode("a", add_special_tokens=False)
        self._has_byte_tokens = tokenizer.convert_tokens_to_ids("<0x80>") not in (None, tokenizer.unk_token_id)
        self.spelling: Callable[[int], tuple[str, bytes]] = lru_cache(2**16)(self._spelling)

    @cached_property
    def longest_token(self) -> int:
        return max(map(len, self._tokenizer.get_vocab()))

    def decode(self, ids: Sequence[int]) -> str:
        if self._backend is None:
            return self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)
        return self._backend.decode(ids, skip_special_tokens=False)

    def text(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        """Returns what a `Detokenizer` gives for these ids in all."""
        text = self.decode([*after, *ids])[len(self.decode(after)) :]
        # With byte tokens, one bad byte would also spoil the good characters before it, which a stream has sent.
        if self._has_byte_tokens and _BROKEN in text:
            detokenizer = Detokenizer(self, after)
            return "".join(map(detokenizer.add, ids)) + detokenizer.rest()
        return text

    def _spelling(self, token: int) -> tuple[str, bytes]:
        """Returns a token's text and its bytes, which may be part of a character."""
        text = self.text([token], after=self.any_text)
        if _BROKEN in text:
            name = self._tokenizer.convert_ids_to_tokens(token)
            if found := _BYTE_TOKEN.fullmatch(name):
                return text, bytes.fromhex(found[1])
            if set(name) <= _BYTES.keys():
                return text, bytes(_BYTES[symbol] for symbol in name)
        return text, text.encode()


class Detokenizer:
    """Gives the text that each token adds, and holds back a character until its last byte has come."""

    def __init__(self, vocabulary: Vocabulary, after: Sequence[int] = ()) -> None:
        self._vocabulary = vocabulary
        # A token's text can depend on whether any came before it, so new ones are decoded after these.
        self._before, self._known = list(after), len(vocabulary.decode(after))
        self._held: list[int] = []

    def add(self, token: int) -> str:
        self._held.append(token)
        text = self._vocabulary.decode(self._before + self._held)
        return "" if text.endswith(_BROKEN) else self._release(text)

    def rest(self) -> str:
        return self._release(self._vocabulary.decode(self._before + self._held)) if self._held else ""

    def _release(self, text: str) -> str:
        new = text[self._known :]
        if text:
            self._before = self._vocabulary.any_text
            self._known = len(self._vocabulary.decode(self._before))
        elif not self._before and self._vocabulary.spelling(self._held[-1])[0]:
            # The token was the space that the decoder dropped, and it drops no second one.
            self._before, self._known = self._held, 0
        self._held = []
        return new
