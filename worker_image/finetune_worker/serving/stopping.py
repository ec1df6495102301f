"""Ends a text at the first of a request's stop strings."""

from collections.abc import Sequence


class StopStrings:
    """Passes a text on piece by piece, and holds back what may turn out to be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stops = stops
        # Each piece that is held back, and whether a stop string can match it.
        self._held: list[tuple[str, bool]] = []
        self.found: str | None = None

    def add(self, text: str, is_special: bool = False) -> str:
        """A special token is not shown to the user, so only a stop string that spells all of it can match it."""
        self._held.append((text, not is_special or any(text in stop for stop in self.stops)))
        shown = "".join(piece for piece, is_shown in self._held if is_shown)
        if matches := [(shown.index(stop), stop) for stop in self.stops if stop in shown]:
            position, self.found = min(matches)
            before, self._held = self._release(position), []
            return before
        starts = (start for start in range(len(shown)) if any(stop.startswith(shown[start:]) for stop in self.stops))
        return self._release(next(starts, len(shown)))

    def rest(self) -> str:
        held, self._held = self._held, []
        return "".join(piece for piece, _ in held)

    def _release(self, count: int) -> str:
        """Gives up this many of the characters that are shown, with the special tokens among them."""
        released = ""
        while self._held:
            piece, is_shown = self._held[0]
            if is_shown and len(piece) > count:
                self._held[0] = piece[count:], True
                return released + piece[:count]
            released += self._held.pop(0)[0]
            count -= len(piece) * is_shown
        return released
