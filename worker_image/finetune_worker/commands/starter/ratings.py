"""Finds a column that rates each row's answer as good or bad, which makes the rows ones for kto."""

from collections.abc import Iterator
from dataclasses import replace

from finetune_worker.commands.starter import roles
from finetune_worker.commands.starter.profiles import Profile
from finetune_worker.commands.starter.roles import Reading
from finetune_worker.data.columns import folded
from finetune_worker.data.formats.unpaired import LABELS

_RATINGS = (
    *("label", "kto tag", "thumbs", "thumb", "rating", "feedback", "vote"),
    *("liked", "helpful", "desirable", "good"),
)
# Beside any other column, a label of two kinds is the class to predict.
_RATED = ("completion", "answer", "response", "output", "reply", "assistant")


def readings(profiles: list[Profile]) -> Iterator[Reading]:
    if not (rating := _among(profiles)):
        return
    others = [each for each in profiles if each is not rating]
    yield Reading("kto") if folded(rating.name) in LABELS else _rated_by(Reading(), rating)
    yield from (_rated_by(reading, rating) for reading in roles.conversations(others, "sft"))
    if (answer := roles.by_name(others, _RATED)) and not answer.has_thumbs_up_and_down:
        guesses = roles.questions_and_answers(others)
        yield from (_rated_by(reading, rating) for reading in guesses if reading.roles["answer"] == [answer.name])


def with_rating(reading: Reading, unused: list[Profile]) -> Reading:
    """Adds the rating, if there is one among the columns that the reading has no use for."""
    return _rated_by(reading, rating) if (rating := _among(unused)) else reading


def _among(profiles: list[Profile]) -> Profile | None:
    # In a column such as thumbs_down, true means bad.
    named = [each for each in profiles if each.rank_in(_RATINGS) is not None and each.rank_in(("down", "not")) is None]
    return roles.by_name([each for each in named if each.has_thumbs_up_and_down], _RATINGS)


def _rated_by(reading: Reading, rating: Profile) -> Reading:
    columns, named = reading.columns | {"label": rating.name}, reading.roles | {"label": [rating.name]}
    return replace(reading, method="kto", columns=columns, roles=named)
