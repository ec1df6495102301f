"""The jobs and the command lines that the pages show are ones that the product accepts."""

import json
import re

import pytest
import typer
from ruamel.yaml import YAML

from finetune_client.cli.job_file import load_job
from finetune_client.cli.main import app
from tests.docs.pages import DOCS, PAGES, code_blocks, name_of
from tests.support.jobs import manifest

COMMANDS = typer.main.get_command(app).commands
HERE_DOCUMENT = re.compile(r"<<'?(\w+)'?\n(.*?)^\1$", re.DOTALL | re.MULTILINE)


def yaml_documents(page):
    """The YAML of the page's code blocks, including that which a shell command takes as a here-document."""
    for language, text in code_blocks(page.read_text()):
        if language == "yaml":
            yield from YAML(typ="safe").load_all(text)
        elif language == "sh":
            bodies = (body for _, body in HERE_DOCUMENT.findall(text) if body.startswith("apiVersion:"))
            yield from (document for body in bodies for document in YAML(typ="safe").load_all(body))


def shown_jobs():
    """Each job on a page. A block that has only a `spec` is completed with the fields that a job must have."""
    for page in PAGES:
        for number, document in enumerate(yaml_documents(page), start=1):
            if document.get("kind") == "FineTuneJob":
                yield pytest.param(document, id=f"{name_of(page)}-{number}")
            elif set(document) == {"spec"}:
                least = manifest()
                spec = least["spec"] | document["spec"]
                spec["data"] = least["spec"]["data"] | spec["data"]
                yield pytest.param(least | {"spec": spec}, id=f"{name_of(page)}-{number}")


def options_of(command):
    names = (name for parameter in COMMANDS[command].params for name in (*parameter.opts, *parameter.secondary_opts))
    return {name for name in names if name.startswith("-")}


def options_in(text):
    return set(re.findall(r"(?<![\w>-])--?[A-Za-z][a-z-]*", text))


@pytest.mark.parametrize("job", list(shown_jobs()))
def test_a_job_on_a_page_is_valid(job, tmp_path):
    (tmp_path / "job.yaml").write_text(json.dumps(job))

    assert load_job(tmp_path / "job.yaml", []).metadata.name == job["metadata"]["name"]


def test_the_command_lines_on_the_pages_use_only_commands_and_options_that_exist():
    scripts = (text for page in PAGES for language, text in code_blocks(page.read_text()) if language == "sh")
    calls = [call for script in scripts for call in re.findall(r"^finetune (\w+)([^#\n]*)", script, re.MULTILINE)]

    assert {command for command, _ in calls} == set(COMMANDS)
    assert [(command, rest) for command, rest in calls if not options_in(rest) <= options_of(command)] == []


@pytest.mark.parametrize("command", COMMANDS)
def test_the_reference_has_every_option_of_a_command(command):
    reference = (DOCS / "reference/command-line.md").read_text()
    shared, own = (
        options_in(reference.partition(f"## {heading}\n")[2].partition("\n## ")[0])
        for heading in ("Shared options", f"`finetune {command}`")
    )

    assert options_of(command) - shared <= own <= options_of(command)
