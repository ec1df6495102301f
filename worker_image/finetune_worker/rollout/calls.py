"""What an agent and a reward are called with, and how an episode can go wrong."""

from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class AgentTask:
    """One episode for an agent to run."""

    # The row's file and line, for messages.
    where: str
    columns: dict[str, Any]
    # The episode's number within its row's group.
    generation: int
    seed: int
    # The OpenAI endpoint of this episode alone, which ends in /v1.
    base_url: str
    api_key: str
    model: str
    # The step that will train on the episode, or the one that is being evaluated.
    step: int
    is_evaluation: bool = False


class EpisodeFailed(Exception):
    """The agent raised, crashed or returned nonsense. The message completes "The agent …"."""

    def __init__(self, problem: str, traceback: str = "") -> None:
        super().__init__(problem)
        self.traceback = traceback


class EpisodeAbandoned(Exception):
    """The agent has gone away through no fault of its code, so the episode is run again from its start."""


class AgentSeat(Protocol):
    async def run(self, task: AgentTask) -> float | None:
        """Returns the agent's reward. Cancelling the call ends the episode, and whatever runs it."""


class Agents(Protocol):
    """What runs a job's episodes. All calls come from one event loop."""

    async def seat(self) -> AgentSeat:
        """Waits until an agent is free to run one episode. The caller then calls the seat's `run` at once."""


@dataclass(frozen=True)
class Exchange:
    """One finished episode, as the rewards see it."""

    where: str
    # The row's columns, by the file's names.
    columns: dict[str, Any]
    # What the model saw, in the row's shape. For an agent whose row has no prompt, the messages of its first call.
    prompt: Any
    # The model's last answer, without and with its special tokens, and as ids.
    completion: str
    raw_completion: str
    completion_ids: list[int]
    # The whole conversation in OpenAI's form. The first `prompt_length` messages came before the model's first answer.
    messages: list[dict[str, Any]]
    prompt_length: int
    seed: int
    step: int
    total_steps: int
