"""Calls the user's rewards or metrics, in a process beside the rank that can be killed when one hangs."""

import json
import signal
import subprocess
import sys
from collections.abc import Sequence
from multiprocessing import Pipe
from typing import Any, Literal

from finetune_api.how import FailurePolicy, Metric
from finetune_api.what import Reward
from finetune_worker.common import heartbeat
from finetune_worker.common.errors import InvalidMetric, InvalidReward, StepRefused
from finetune_worker.rollout.supervisor import KILL_ALL
from finetune_worker.rollout.user_code import UserCode

Kind = Literal["reward", "metric"]

_BEAT_SECONDS = 0.25
# Computing an advantage squares the values, which must not overflow.
_LARGEST = 1e100
_ERRORS: dict[Kind, tuple[type[StepRefused], str]] = {
    "reward": (InvalidReward, "Correct it. If a step has finished, that takes a new job name, with continueFrom."),
    "metric": (InvalidMetric, "Correct it, or take it out of evaluation.metrics."),
}


def require_python(kind: Kind, functions: Sequence[Reward | Metric]) -> None:
    """Raises unless each function's source compiles. None of it is run."""
    for function in functions:
        try:
            compile(function.source or "", function.name, "exec", dont_inherit=True)
        except (SyntaxError, ValueError) as error:
            message = f"The {kind} {function.name} is not valid Python: {error}. Correct its source."
            raise _ERRORS[kind][0](message) from None


class FunctionClient:
    def __init__(self, kind: Kind, functions: Sequence[Reward | Metric], policy: FailurePolicy, code: UserCode) -> None:
        self._kind, self._functions = kind, functions
        hang = policy.hang_timeout_seconds, "hangTimeoutSeconds"
        self._limit = min((policy.reward_timeout_seconds, "rewardTimeoutSeconds"), hang)
        self._connection, theirs = Pipe()
        with theirs:
            arguments = [kind, str(theirs.fileno()), str(code.folder or "")]
            self._process = subprocess.Popen(
                [code.python, "-P", "-u", "-m", "finetune_worker.rollout.function_process", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=sys.stderr,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                # The order of a set of strings would differ between attempts.
                env={"PYTHONHASHSEED": "0", **code.variables},
            )
        for function in functions:
            given = {"source": function.source} if function.source else {"entrypoint": function.entrypoint}
            self._request({"name": function.name, **given}, "as it was loaded", hang)

    def call_each(self, arguments: dict[str, Any], where: str, seed: int) -> list[float]:
        """Gives each function's value for these keyword arguments. `where` names their row."""
        # The arguments travel as text, so that each function gets a copy of its own to change.
        request, when, values = {"arguments": json.dumps(arguments), "seed": seed}, f"for {where}", []
        for function in self._functions:
            values.append(value := self._request({"name": function.name, **request}, when, self._limit))
            if abs(value * getattr(function, "weight", 1)) > _LARGEST:
                raise self._refusal(function.name, f"returned a number too large to compute with ({value:.0e})", when)
        return values

    def _request(self, request: dict[str, Any], when: str, limit: tuple[int, str]) -> float:
        (seconds, field), waited = limit, 0.0
        try:
            self._connection.send_bytes(json.dumps(request).encode())
            while not self._connection.poll(_BEAT_SECONDS):
                heartbeat.beat()
                # Counting the polls leaves out any time for which the whole machine stood still.
                if (waited := waited + _BEAT_SECONDS) > seconds:
                    self._process.send_signal(KILL_ALL)
                    cure = f"If it needs longer, raise failurePolicy.{field}."
                    raise self._refusal(request["name"], f"hung: it gave no answer within {seconds} s", when, cure)
            reply = json.loads(self._connection.recv_bytes())
        except (EOFError, ConnectionError):
            code = self._process.wait()
            if code == -signal.SIGKILL:
                # Anybody may have sent that signal, so another attempt is worth making.
                raise ChildProcessError(f"the {self._kind} {request['name']} was killed {when}") from None
            how = signal.Signals(-code).name if code < 0 else f"the exit code {code}"
            reply = {"problem": f"ended its process with {how}"}
        heartbeat.beat()
        if "problem" in reply:
            raise self._refusal(request["name"], reply["problem"], when)
        return reply["value"]

    def _refusal(self, name: str, problem: str, when: str, cure: str = "") -> StepRefused:
        error, usual_cure = _ERRORS[self._kind]
        return error(f"The {self._kind} {name} {problem} {when}. {cure or usual_cure}")
