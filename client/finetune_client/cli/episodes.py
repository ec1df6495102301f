"""`finetune episodes`: shows the episodes that a run has stored."""

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from finetune_client.cli.arguments import Context, Local, Namespace, OutputOption, Run, opened_run, refuse, say

if TYPE_CHECKING:
    from finetune_worker.run.episodes import Episode

_JSON_KEYS = (
    *("row", "generation", "reward", "advantage", "policyStep", "messages", "sequences"),
    *("where", "group", "agentReward", "rewards", "promptLength"),
)


def episodes(
    run: Run,
    step: Annotated[int | None, typer.Option(metavar="N", help="The step. Absent: the newest complete one.")] = None,
    row: Annotated[
        int | None, typer.Option(metavar="N", help="Only this row's group. Rows count from 0, in file order.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Show every group, and not the most varied one.")] = False,
    evaluation: Annotated[bool, typer.Option("--eval", help="The episodes of the evaluation after the step.")] = False,
    failed: Annotated[bool, typer.Option("--failed", help="Only the failed episodes, with their tracebacks.")] = False,
    namespace: Namespace = None,
    context: Context = None,
    local: Local = None,
    output: OutputOption = None,
) -> None:
    """Show what a grpo or distill run has sampled, with any rewards. It may still be running."""
    from finetune_client.cli import episodes_text
    from finetune_client.stored_episodes import chosen_episodes

    def is_default(episode: "Episode") -> bool:
        if row not in (None, episode.row):
            return False
        if failed:
            return episode.failure is not None
        return (episode.reward if evaluation else episode.advantage) is not None

    with opened_run(run, namespace, context, local) as folder:
        occasion, stored = chosen_episodes(folder, step, evaluation, is_default)
    title = f"The evaluation after step {occasion.step}" if evaluation else f"Step {occasion.step}"
    if not (found := [episode for episode in stored if row in (None, episode.row)]):
        rows = sorted({episode.row for episode in stored})
        listed = ", ".join(map(str, rows[:20])) + ", …" * (len(rows) > 20)
        refuse(f"--row {row}: {title[0].lower()}{title[1:]} has no episodes of that row. Its rows are {listed}.")
    if output:
        chosen = (episode for episode in found if (episode.failure is not None) == failed)
        # An indent would give each token a line.
        typer.echo(json.dumps([_as_json(episode, occasion.step) for episode in chosen]))
    elif failed:
        episodes_text.show_failed(title, found)
    else:
        episodes_text.show(title, found, everything or row is not None)
    if not (evaluation or failed or any(episode.advantage is not None for episode in stored)):
        say(f"{title} is not complete, so its episodes have no advantages yet.")


def _as_json(episode: "Episode", step: int) -> dict[str, Any]:
    fields = episode.model_dump()
    keys = _JSON_KEYS if episode.failure is None else (*_JSON_KEYS, "failure", "traceback")
    return {key: fields[key] for key in keys} | {"step": step}
