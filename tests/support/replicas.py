"""Real rollout replicas for a trial, forked from the tests' warm process, and what lists them for the ranks."""

import json
import os
import signal
import sys
import threading
import urllib.request
import uuid
from contextlib import suppress
from pathlib import Path

from finetune_api.messages import Assignment, Report, RolloutServer
from finetune_worker.agent.fork_server import FORK_SERVER
from finetune_worker.common.sockets import listen_on
from tests.support.waiting import wait_for

LOOPBACK = "127.0.0.1"
# For the mark `preload`.
REPLICA_MODULE = "finetune_worker.replica.replica"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def write_assignment(file, assignment):
    draft = file.with_suffix(".draft")
    draft.write_text(assignment.to_json())
    draft.replace(file)


def _run_replica(environment, listener, log):
    own = {"FINETUNE_SOCKET_FD": str(listener.detach()), "FINETUNE_PARENT_PID": str(os.getppid())}
    os.environ.update(environment | own)
    with log.open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    from finetune_worker.replica.service import main

    main()


class ReplicaProcess:
    def __init__(self, storage, assignment, environment):
        self.name, self.assignment = f"rollout-{assignment.node_rank}-{uuid.uuid4().hex[:4]}", assignment
        self._assignment_file, self.final_file = storage / f"{self.name}.json", storage / f"{self.name}.final"
        # Whether the test has ended or frozen it.
        self.is_disturbed = False
        self.server = None
        self.order(assignment.order)
        settings = {
            "ASSIGNMENT_FILE": self._assignment_file,
            "TERMINATION_FILE": self.final_file,
            "STORAGE": storage,
            "INPUTS": storage,
            "CACHE": storage / "cache",
            "ADDRESS": LOOPBACK,
        }
        environment = environment | {f"FINETUNE_{name}": str(value) for name, value in settings.items()}
        with listen_on(LOOPBACK) as listener:
            self._agent_address = f"{LOOPBACK}:{listener.getsockname()[1]}"
            arguments = (environment, listener, storage / "replicas.log")
            self.process = FORK_SERVER.Process(target=_run_replica, args=arguments)
            self.process.start()
        self.pid = self.process.pid

    def order(self, order):
        write_assignment(self._assignment_file, self.assignment.model_copy(update={"order": order}))

    def report(self, timeout=30):
        """Returns the last report of a replica that has exited, and None for one that does not answer."""
        with suppress(OSError), _DIRECT.open(f"http://{self._agent_address}/status", timeout=timeout) as answer:
            return Report.model_validate(json.load(answer))
        with suppress(OSError, ValueError):
            return Report.model_validate_json(self.final_file.read_bytes())
        return None

    def look(self, timeout=30):
        """Sets `server` once the replica is ready, and returns its report."""
        if (report := self.report(timeout)) and report.prepared:
            address = f"{LOOPBACK}:{report.sampler_port}"
            self.server = RolloutServer(name=self.name, address=address, agent_address=self._agent_address)
        return report

    def wait_until_ready(self, timeout=120):
        def is_ready():
            report = self.look()
            assert self.process.is_alive(), report
            return self.server

        return wait_for(is_ready, f"{self.name} to be ready", timeout)

    def signal(self, number):
        self.is_disturbed = True
        with suppress(ProcessLookupError):
            os.kill(self.pid, number)

    def kill(self):
        if self.process.is_alive():
            self.signal(signal.SIGKILL)
        self.process.join()


class Replicas:
    """Keeps the leader's assignment file up to date with the replicas that are ready."""

    def __init__(self, storage):
        self._storage, self.assignment_file = storage, storage / "assignment.json"
        self.running = []
        # This says which replica has failed without the test's doing.
        self.failure = None
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._attempt = self._spec = self._environment = self._listed = None
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    @property
    def log(self):
        return (self._storage / "replicas.log").read_text()

    def serve(self, assignment, spec, environment):
        """From now on, the file has this assignment, and new replicas get this spec and these variables."""
        with self._lock:
            self._attempt, self._spec, self._environment, self._listed = assignment, spec, environment, None
            self._list()

    def add(self):
        taken = {replica.assignment.node_rank for replica in self.running}
        slot = min(set(range(len(taken) + 1)) - taken)
        given = {"order": "wait", "attempt": 0, "node_rank": slot, "nodes": self._spec.rollouts.replicas}
        assignment = Assignment.model_validate(self._attempt.to_dict() | {"spec": self._spec.to_dict()})
        replica = ReplicaProcess(self._storage, assignment.model_copy(update=given), self._environment)
        self.running = [*self.running, replica]
        return replica

    def remove(self, replica):
        """Kills a replica, and then takes it off the list."""
        replica.kill()
        self.running = [each for each in self.running if each is not replica]

    def close(self):
        self._closed.set()
        self._thread.join()
        for replica in self.running:
            replica.kill()

    def _watch(self):
        while not self._closed.wait(0.05):
            for replica in self.running:
                if not replica.server and not replica.is_disturbed:
                    replica.look(timeout=1)
                if not replica.is_disturbed and not Path(f"/proc/{replica.pid}").exists():
                    self.failure = f"{replica.name} has exited: {replica.report()}\n{self.log}"
            with self._lock:
                self._list()

    def _list(self):
        servers = [replica.server for replica in self.running if replica.server]
        if self._attempt and servers != self._listed:
            write_assignment(self.assignment_file, self._attempt.model_copy(update={"rollout_servers": servers}))
            self._listed = servers
