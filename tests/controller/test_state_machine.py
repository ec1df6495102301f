"""Two operator replicas that both believe that they lead, with stale caches, lost events, and a crash in any call."""

import asyncio
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from finetune_operator.backends.cache import JobCache
from finetune_operator.backends.cluster import ClusterBackend, ClusterContext
from finetune_operator.backends.cluster_writes import StaleCache
from finetune_operator.backends.diagnosis import ClaimChecker, EventReader
from finetune_operator.backends.kube import ApiError
from finetune_operator.backends.pod_lists import PodLister
from finetune_operator.controller import reconcile_job
from finetune_operator.lifecycle.roles import is_rollout_pod
from finetune_operator.manifests.platform import Platform
from tests.controller.simulation import Crash, FakeAgentPoller, FakeApi, Nodes, assignment_of

REPLICAS, PODS = st.integers(0, 1), st.integers(0, 7)
EDITS = [
    *({"suspend": value} for value in (True, False)),
    *({"workers": {"nodes": count}} for count in (1, 2, 3)),
    *({"rollouts": {"replicas": count}} for count in (0, 1, 2)),
    *({"rollouts": {"image": image}} for image in ("one", "other")),
]


class Replica:
    def __init__(self, api):
        self.api, self.cache, self.agents = api, JobCache(), FakeAgentPoller()
        readers = ClaimChecker(api), EventReader(api), PodLister(api)
        cluster = ClusterContext(
            api, *readers, Platform(), "image", timedelta(minutes=5), has_waiting_dependents=lambda *_: False
        )
        self.backend = ClusterBackend(cluster, self.cache, self.agents, "team", "job")
        # The replica starts with its list of jobs received, and its list of pods still outstanding.
        self.cache.update_job(api.store(api.job))
        self.watched = len(api.history)

    def watch(self, count, loses=False):
        events = self.api.history[self.watched :][:count]
        self.watched += len(events)
        for body, deleted in [] if loses else events:
            (self.cache.update_pod if body["kind"] == "Pod" else self.cache.update_job)(body, deleted)


class Lifecycle(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.loop = asyncio.new_event_loop()
        self.clock = mock.patch("finetune_operator.reconcile.datetime", SimpleNamespace(now=lambda _: self.api.now))
        self.clock.start()
        self.node_ranks, self.api = {}, None
        # These rollout pods have been offered to a leader.
        self.offered = set()

    @initialize(
        nodes=st.integers(1, 3), elastic=st.booleans(), rollout_pods=st.integers(0, 2), rounds=st.sampled_from([0, 4])
    )
    def create(self, nodes, elastic, rollout_pods, rounds):
        workers = {"nodes": nodes, "minNodes": 1 if elastic else None}
        grpo = {"method": "grpo", "grpo": {"agent": {"external": True}}, "rollouts": {"replicas": rollout_pods}}
        self.api = FakeApi(self.check, **grpo, workers=workers, failurePolicy={"maxFailures": 1000})
        self.nodes, self.replicas = Nodes(self.api), [Replica(self.api), Replica(self.api)]
        for _ in range(rounds):
            self.all_goes_well(0)

    def check(self, kind, value):
        """Checks the invariants at each write, so that no state between two writes goes unchecked."""
        status = self.api.job.get("status", {"phase": "Pending", "attempt": 0})
        is_finished = status["phase"] == "Succeeded"
        if kind == "status":
            assert value["phase"] == "Succeeded" or not is_finished
            assert value["attempt"] - status["attempt"] in ((0,) if is_finished else (0, 1))
            assert value["preemptions"] <= value["attempt"]
        elif kind == "create":
            assert not is_finished
            pods = self.api.pods.items()
            active = [
                n
                for n, pod in pods
                if "deletionTimestamp" not in pod["metadata"]
                and "terminated" not in str(pod.get("status"))
                and is_rollout_pod(n) == is_rollout_pod(value)
            ]
            spec = self.api.job["spec"]
            most = spec["rollouts"]["replicas"] if is_rollout_pod(value) else spec["workers"]["nodes"]
            assert len(active) < most, f"{value} is one too many beside {active}"
            assert value not in self.offered, "The leader would take the new pod for the one that has its weights."
        elif (assignment := value[1])["order"] == "run":
            assert not is_finished
            assert assignment["attempt"] == status["attempt"]
            node_rank, holder = (assignment["attempt"], assignment["nodeRank"]), (value[0], assignment["leader"])
            assert self.node_ranks.setdefault(node_rank, holder) == holder
            assert not is_rollout_pod(value[0])
            servers = {server["name"] for server in assignment.get("rolloutServers", ())}
            assert all(map(is_rollout_pod, servers))
            assert not servers or assignment["nodeRank"] == 0
            self.offered |= servers

    @rule(replica=REPLICAS, crash_countdown=st.none() | st.integers(0, 8))
    def reconcile(self, replica, crash_countdown):
        self.api.crash_countdown, backend = crash_countdown, self.replicas[replica].backend
        try:
            self.loop.run_until_complete(reconcile_job(backend))
        except Crash:
            self.replicas[replica] = Replica(self.api)
        except (ApiError, StaleCache):
            backend.invalidate_cache()

    @rule(replica=REPLICAS, count=st.integers(1, 6), loses=st.booleans())
    def events_come_late_or_never(self, replica, count, loses):
        self.replicas[replica].watch(count, loses)

    @rule(replica=REPLICAS)
    def agents_are_polled(self, replica):
        self.replicas[replica].agents.poll(self.nodes)

    @rule(replica=REPLICAS, crash_countdown=st.none() | st.integers(0, 8))
    def all_goes_well(self, replica, crash_countdown=None):
        for name in list(self.api.pods):
            self.nodes.work(name)
        self.replicas[replica].watch(None)
        self.agents_are_polled(replica)
        self.reconcile(replica, crash_countdown)

    @rule(pod=PODS, fault=st.sampled_from(["work", "evict", "vanish", "lose", "crash", "exit"]))
    def something_happens_to_a_pod(self, pod, fault):
        if names := list(self.api.pods):
            ways = {
                "evict": self.api.delete,
                "crash": lambda name: self.nodes.end(name, "Failed"),
                "exit": lambda name: self.nodes.exit(name, 1),
            }
            (ways.get(fault) or getattr(self.nodes, fault))(names[pod % len(names)])

    @rule(replica=REPLICAS)
    def the_operator_restarts_and_withdraws_no_working_rollout_pod(self, replica):
        self.all_goes_well(replica)
        if not self.api.job.get("status", {}).get("lifecycle", {}).get("group"):
            return
        before = self.offered_now() & self.working_rollout_pods()
        self.replicas[replica] = Replica(self.api)
        self.reconcile(replica, None)
        assert (
            self.api.job["status"]["phase"] == "Succeeded" or before & self.working_rollout_pods() <= self.offered_now()
        )

    def offered_now(self):
        assignments = map(assignment_of, self.api.pods.values())
        return {server["name"] for each in assignments for server in each.get("rolloutServers", ())}

    def working_rollout_pods(self):
        agents, pods = self.nodes.agents, self.api.pods
        working = {name for name in agents if is_rollout_pod(name) and not agents[name].outcome} - self.nodes.cut_off
        return {name for name in working if "deletionTimestamp" not in pods[name]["metadata"]}

    @rule(edit=st.sampled_from(EDITS))
    def the_spec_is_edited(self, edit):
        self.api.edit(**edit)

    @rule(seconds=st.sampled_from([1, 20, 400]))
    def time_passes(self, seconds):
        self.api.now += timedelta(seconds=seconds)

    @rule(luck=st.integers(0, 3))
    def training_may_end(self, luck):
        for name in self.api.pods if luck == 3 else ():
            self.nodes.end(name, "Succeeded")

    def teardown(self):
        """Whatever has happened, the job gets to its end and frees its nodes."""
        try:
            if self.api:
                self.api.edit(suspend=False)
                for _ in range(12):
                    self.time_passes(100)
                    self.replicas[0].backend.invalidate_cache()
                    self.all_goes_well(0)
                    self.training_may_end(3)
                assert self.api.job["status"]["phase"] == "Succeeded"
                assert self.nodes.agents.keys() <= self.nodes.cut_off
        finally:
            self.clock.stop()
            self.loop.close()


TestLifecycle = Lifecycle.TestCase
TestLifecycle.settings = settings(max_examples=150, stateful_step_count=60, suppress_health_check=list(HealthCheck))
