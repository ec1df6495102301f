"""Argo CD's health check, run by the version of Lua that Argo CD implements."""

import json
from typing import get_args

import pytest

from finetune_api.status import Phase
from tests.gitops.examples import documents
from tests.gitops.situations import in_each_phase, stored
from tests.support.cluster.install import conda_tools
from tests.support.cluster.processes import run

pytestmark = pytest.mark.slow

EXPECTED = {
    "Pending": "Progressing",
    "Starting": "Progressing",
    "Running": "Healthy",
    "Recovering": "Progressing",
    "Suspended": "Suspended",
    "Succeeded": "Healthy",
    "Failed": "Degraded",
}


def to_lua(value):
    if isinstance(value, list):
        value = dict(enumerate(value, start=1))
    if isinstance(value, dict):
        return "{" + ", ".join(f"[{to_lua(key)}] = {to_lua(item)}" for key, item in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)


def health(job):
    (settings,) = documents("argocd/argocd-cm.yaml")
    script = settings["data"]["resource.customizations.health.finetune.dev_FineTuneJob"]
    # Argo CD withholds most of the standard library, and this withholds all of it.
    program = f"""
        local check = assert(loadstring({to_lua(script)}))
        local result = setfenv(check, {{obj = {to_lua(job)}}})()
        io.write(result.status, "\\n", result.message)
    """
    return tuple(run(conda_tools("lua", "lua==5.1.5") / "bin/lua", "-", input=program).stdout.split("\n", 1))


@pytest.mark.parametrize("phase", get_args(Phase))
def test_each_phase_has_a_health_and_shows_the_jobs_message(phase):
    world = in_each_phase()[phase]
    assert health(stored(world)) == (EXPECTED[phase], world.status.message)


@pytest.mark.parametrize("phase", ["Running", "Suspended", "Succeeded", "Failed"])
def test_an_edit_is_progressing_until_the_operator_has_seen_it(phase):
    assert health(stored(in_each_phase()[phase], unseen_edits=1))[0] == "Progressing"


def test_a_job_without_a_status_is_progressing():
    assert health({"metadata": {"generation": 1}})[0] == "Progressing"


def test_a_phase_of_a_later_operator_is_unknown():
    job = stored(in_each_phase()["Running"])
    job["status"]["phase"] = "Dreaming"
    assert health(job)[0] == "Unknown"
