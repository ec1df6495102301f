"""The text of `finetune episodes`."""

from collections import Counter
from statistics import fmean

import typer

from finetune_client.cli.conversation_text import Message, heading, one_line, show_labelled, show_messages
from finetune_client.figures import aligned
from finetune_worker.run.episodes import Episode

Group = list[Episode]

_LISTED_CAUSES, _LONGEST_CAUSE = 5, 200


def show(title: str, episodes: list[Episode], every_group: bool) -> None:
    groups: dict[int, Group] = {}
    for episode in episodes:
        groups.setdefault(episode.group, []).append(episode)
    is_scored = any(map(_is_scored, episodes))
    mean = f", mean reward {_number(fmean(rewards))}" if (rewards := _rewards(episodes)) and is_scored else ""
    heading(f"{title}: {_counted(len(episodes), 'episode')} in {_counted(len(groups), 'group')}{mean}")
    _show_causes(episodes)
    if len(groups) > 1:
        rows = (_table_of_rewards if is_scored else _table_of_lengths)(list(groups.values()))
        typer.echo("\n".join(["", *aligned(rows, right_from=2)]))
    usable = [group for group in groups.values() if any(episode.failure is None for episode in group)]
    shown = usable if every_group or not usable else [max(usable, key=_interest)]
    for group in shown:
        _show_group(group, is_scored)
    if len(shown) < len(usable):
        typer.echo("\nFor another group, add --row N. For every group, add --all.")


def show_failed(title: str, episodes: list[Episode]) -> None:
    failed = [episode for episode in episodes if episode.failure is not None]
    heading(f"{title}: {len(failed):,} of {_counted(len(episodes), 'episode')} failed")
    for episode in failed:
        typer.echo()
        heading(f"Row {episode.row} ({episode.where}), generation {episode.generation}")
        show_messages(episode.messages)
        show_labelled("failure", f"The agent {episode.failure}")
        if episode.traceback:
            show_labelled("traceback", episode.traceback.rstrip())


def _show_causes(episodes: list[Episode]) -> None:
    causes = Counter(episode.failure[:_LONGEST_CAUSE] for episode in episodes if episode.failure is not None)
    if not causes:
        return
    typer.echo(f"Failed and left out: {causes.total():,}. For the tracebacks, add --failed.")
    listed = causes.most_common(_LISTED_CAUSES)
    for cause, count in listed:
        typer.echo(one_line(f"{count:>6,}  The agent {cause}"))
    if others := causes.total() - sum(count for _, count in listed):
        typer.echo(f"{others:>6,}  Other causes")


def _is_scored(episode: Episode) -> bool:
    """An episode that nothing scores, as in distill, is stored with a total of 0 that has no parts."""
    return episode.reward != 0 or bool(episode.rewards) or episode.agent_reward is not None


def _table_of_rewards(groups: list[Group]) -> list[list[str]]:
    rows = [["Row", "Where", "Mean", "Worst", "Best", "Failed"]]
    for group in groups:
        rewards, failures = _rewards(group), sum(episode.failure is not None for episode in group)
        figures = [_number(figure(rewards) if rewards else None) for figure in (fmean, min, max)]
        rows.append([str(group[0].row), one_line(group[0].where), *figures, str(failures)])
    return rows


def _table_of_lengths(groups: list[Group]) -> list[list[str]]:
    rows = [["Row", "Where", "Mean tokens", "Cut off"]]
    for group in groups:
        figures = _number(fmean(map(_sampled_tokens, group))), str(sum(episode.cut_off for episode in group))
        rows.append([str(group[0].row), one_line(group[0].where), *figures])
    return rows


def _show_group(group: Group, is_scored: bool) -> None:
    ranked = _best_and_worst_first([episode for episode in group if episode.failure is None])
    prompt, rewards = _shared_prompt(ranked), _rewards(ranked)
    is_flat = is_scored and len(rewards) > 1 and len(set(rewards)) == 1
    typer.echo()
    heading(f"Row {group[0].row} ({group[0].where}){': all have the same reward' * is_flat}")
    show_messages(prompt)
    places = dict(enumerate(("Best: generation", "Worst: generation"))) if len(set(rewards)) > 1 else {}
    for place, episode in enumerate(ranked):
        typer.echo()
        figures = f"{_scores(episode)}, {_length(episode)}" if is_scored else _length(episode)
        heading(f"{places.get(place, 'Generation')} {episode.generation}, {figures}")
        show_messages(episode.messages[len(prompt) :])
        if not episode.sequences:
            typer.echo("  The agent did not call the model.")


def _best_and_worst_first(episodes: Group) -> Group:
    """The others follow from better to worse, and last come those that have no reward yet."""
    scored = sorted((each for each in episodes if each.reward is not None), key=lambda each: -(each.reward or 0))
    if len(set(_rewards(scored))) > 1:
        scored.insert(1, scored.pop())
    return scored + [each for each in episodes if each.reward is None]


def _shared_prompt(episodes: Group) -> list[Message]:
    shared: list[Message] = []
    for first, *others in zip(*(episode.messages[: episode.prompt_length] for episode in episodes), strict=False):
        if any(other != first for other in others):
            break
        shared.append(first)
    return shared


def _scores(episode: Episode) -> str:
    parts = [("agent", episode.agent_reward), *episode.rewards.items()]
    known = [f"{name} {_number(value)}" for name, value in parts if value is not None]
    text = "no reward yet" if episode.reward is None else f"reward {_number(episode.reward)}"
    text += f" ({', '.join(known)})" if episode.rewards and known else ""
    return text + ("" if episode.advantage is None else f", advantage {episode.advantage:+.3f}")


def _length(episode: Episode) -> str:
    cut_off = f", {_counted(episode.cut_off, 'answer')} cut off" if episode.cut_off else ""
    return _counted(_sampled_tokens(episode), "token") + cut_off


def _sampled_tokens(episode: Episode) -> int:
    return sum(len(each.log_probs) for each in episode.sequences)


def _interest(group: Group) -> tuple[float, float]:
    """The group whose rewards differ most shows best what the model is being taught. Among equals it is the worst."""
    rewards = _rewards(group) or [0.0]
    return max(rewards) - min(rewards), -min(rewards)


def _rewards(episodes: Group) -> list[float]:
    return [episode.reward for episode in episodes if episode.failure is None and episode.reward is not None]


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
