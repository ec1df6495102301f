"""What a job with `grpo.agent.external` and a user's script tell each other, over one WebSocket.

The socket also carries the agents' calls of the model, so hundreds of episodes need only one port-forward. A lease
lasts no longer than its socket. The two sides may be of different releases, so a field or a message may be added but
never changed.
"""

import json
from typing import Any

from finetune_api.base import Document

ROUTE = "/external-agent"
KEYS_FOLDER = "agent-keys"


class Keys(Document):
    """One attempt's secrets, in the run folder. Anyone on the machine can reach a loopback port, or listen on one."""

    # The script shows this as its bearer token.
    script: str
    # The job shows this in its `Welcome`.
    job: str


def keys_file(attempt: int) -> str:
    return f"{KEYS_FOLDER}/{attempt}.json"


class Message(Document):
    def encode(self) -> str:
        # pydantic's own encoder refuses half a surrogate pair, which a row or a model's text may have.
        return json.dumps([type(self).__name__, self.model_dump()])


# A script sends these.


class Want(Message):
    """Asks for one more episode."""


class Leaving(Message):
    """Takes back every `Want`. The script stays only for the episodes that it has."""


class Call(Message):
    """An HTTP request to an episode's endpoint. One for a lost episode is answered too, and is not recorded."""

    call: int
    episode: str
    method: str
    # This is what follows /v1/.
    path: str
    body: str


class CancelCall(Message):
    call: int


class Finish(Message):
    episode: str
    reward: float | None = None
    # These words complete "The agent …".
    failure: str | None = None
    traceback: str = ""


class GiveBack(Message):
    episode: str


# The job sends these.


class Welcome(Message):
    key: str


class Lease(Message):
    # This id cannot be guessed, and no other lease of any attempt has it.
    episode: str
    row: dict[str, Any]
    where: str
    generation: int
    seed: int
    step: int
    is_evaluation: bool
    model: str
    max_calls: int


class Answer(Message):
    call: int
    status: int
    content_type: str
    body: str


class Accepted(Message):
    """Says that the job has the episode's reward or failure."""

    episode: str


class Revoked(Message):
    """Says that the job has ended the episode by itself, as it does after a timeout."""

    episode: str


_KINDS = {kind.__name__: kind for kind in Message.__subclasses__()}


def decode(text: str) -> Message | None:
    """Returns None for a message that this release does not know."""
    name, fields = json.loads(text)
    return _KINDS[name].model_validate(fields) if name in _KINDS else None


def body_text(body: bytes) -> str:
    return body.decode(errors="surrogateescape")


def body_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
