"""What rewards, metrics and agents have in common on the rank's side, and a client that calls functions one by one."""

import json
import signal
from collections.abc import Sequence
from multiprocessing import Pipe
from typing import Any, Literal, NamedTuple

from finetune_api.how import FailurePolicy, Metric
from finetune_api.what import Agent, Reward
from finetune_worker.common import heartbeat
from finetune_worker.common.errors import InvalidAgent, InvalidMetric, InvalidReward, StepRefused
from finetune_worker.rollout.supervisor import KILL_ALL
from finetune_worker.rollout.user_code import UserCode
from finetune_worker.rollout.user_function import source_name

Kind = Literal["reward", "metric", "agent"]

AS_LOADED = "as it was loaded"
POLL_SECONDS = 0.25
# Computing an advantage squares the values, which must not overflow.
_LARGEST = 1e100
_CORRECT_WHAT = "Correct it. If a step has finished, that takes a new job name, with continueFrom."
_ERRORS: dict[Kind, tuple[type[StepRefused], str]] = {
    "reward": (InvalidReward, _CORRECT_WHAT),
    "agent": (InvalidAgent, _CORRECT_WHAT),
    "metric": (InvalidMetric, "Correct it, or take it out of evaluation.metrics."),
}


class TimeLimit(NamedTuple):
    seconds: int
    # The field of failurePolicy that sets it.
    field: str

    @classmethod
    def of_loading(cls, policy: FailurePolicy) -> "TimeLimit":
        return cls(policy.hang_timeout_seconds, "hangTimeoutSeconds")

    @classmethod
    def of_a_call(cls, policy: FailurePolicy) -> "TimeLimit":
        return min(cls(policy.reward_timeout_seconds, "rewardTimeoutSeconds"), cls.of_loading(policy))


class CallFailed(Exception):
    """A function gave no value. The message completes "The reward NAME …"."""

    def __init__(self, problem: str, traceback: str = "", cure: str = "", was_killed: bool = False) -> None:
        super().__init__(problem)
        self.traceback, self._cure, self.was_killed = traceback, cure, was_killed

    def as_job_error(self, kind: Kind, name: str, when: str) -> Exception:
        if self.was_killed:
            # Anybody may have sent that signal, so another attempt is worth making.
            return ChildProcessError(f"the {source_name(kind, name)} was killed {when}")
        error, usual_cure = _ERRORS[kind]
        return error(f"The {source_name(kind, name)} {self} {when}. {self._cure or usual_cure}")


class ProcessLost(CallFailed):
    """The function's process has ended, or has been killed because it hung."""

    @classmethod
    def by_exit(cls, code: int, traceback: str = "") -> "ProcessLost":
        names = {-number: number.name for number in signal.Signals}
        how = names.get(code, f"the signal {-code}" if code < 0 else f"the exit code {code}")
        if code == -signal.SIGKILL:
            return cls("was killed by SIGKILL, perhaps for lack of memory", was_killed=True)
        return cls(f"ended its process with {how}", traceback)

    @classmethod
    def by_hang(cls, limit: TimeLimit) -> "ProcessLost":
        cure = f"If it needs longer, raise failurePolicy.{limit.field}."
        return cls(f"hung: it gave no answer within {limit.seconds} s", cure=cure)


def require_python(kind: Kind, functions: Sequence[Reward | Metric | Agent]) -> None:
    """Raises unless each function's source compiles. None of it is run."""
    for function in map(definition_of, functions):
        try:
            compile(function["source"] or "", function["name"] or kind, "exec", dont_inherit=True)
        except (SyntaxError, ValueError) as error:
            message = f"The {source_name(kind, function['name'])} is not valid Python: {error}. Correct its source."
            raise _ERRORS[kind][0](message) from None


def definition_of(function: Reward | Metric | Agent) -> dict[str, Any]:
    """What a process needs to load the function. A job has one agent, which has no name."""
    return {"name": getattr(function, "name", ""), "source": function.source, "entrypoint": function.entrypoint}


def require_moderate(value: float | None, weight: float = 1) -> None:
    if value is not None and abs(value * weight) > _LARGEST:
        raise CallFailed(f"returned a number too large to compute with ({value:.0e})")


class FunctionClient:
    """Calls functions one at a time, in a process beside the rank that can be killed when one hangs."""

    def __init__(self, kind: Kind, functions: Sequence[Reward | Metric], policy: FailurePolicy, code: UserCode) -> None:
        self._kind, self._functions, self._limit = kind, functions, TimeLimit.of_a_call(policy)
        self._connection, theirs = Pipe()
        with theirs:
            self._process = code.start("finetune_worker.rollout.function_process", kind, theirs)
        for function in functions:
            self._call(function, definition_of(function), AS_LOADED, TimeLimit.of_loading(policy))

    def call_each(self, arguments: dict[str, Any], where: str, seed: int) -> list[float]:
        """Gives each function's value for these keyword arguments. `where` names their row."""
        # The arguments travel as text, so that each function gets a copy of its own to change.
        request = {"arguments": json.dumps(arguments), "seed": seed}
        return [self._call(function, request, f"for {where}", self._limit) for function in self._functions]

    def _call(self, function: Reward | Metric, request: dict[str, Any], when: str, limit: TimeLimit) -> float:
        try:
            value = self._request({"name": function.name, **request}, limit)
            require_moderate(value, getattr(function, "weight", 1))
        except CallFailed as failure:
            raise failure.as_job_error(self._kind, function.name, when) from None
        return value

    def _request(self, request: dict[str, Any], limit: TimeLimit) -> float:
        waited = 0.0
        try:
            self._connection.send_bytes(json.dumps(request).encode())
            while not self._connection.poll(POLL_SECONDS):
                heartbeat.beat()
                # Counting the polls leaves out any time for which the whole machine stood still.
                if (waited := waited + POLL_SECONDS) > limit.seconds:
                    self._process.send_signal(KILL_ALL)
                    raise ProcessLost.by_hang(limit)
            reply = json.loads(self._connection.recv_bytes())
        except (EOFError, ConnectionError):
            raise ProcessLost.by_exit(self._process.wait()) from None
        heartbeat.beat()
        if "problem" in reply:
            raise CallFailed(reply["problem"])
        return reply["value"]
