"""`finetune chat`: talks to a run or a model, through the same server as `finetune serve`."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from finetune_client.cli import served
from finetune_client.cli.arguments import Context, Local, Namespace, refuse, say
from finetune_client.cli.chat_attachments import read_attachment
from finetune_client.cli.export import Dtype


def chat(
    run_or_model: served.RunOrModel,
    base: Annotated[bool, typer.Option("--base", help="Show the base model's answer beside the trained one.")] = False,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system prompt.")] = None,
    image: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="A picture for the first message. Repeatable.")
    ] = None,
    audio: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="A sound clip for the first message. Repeatable.")
    ] = None,
    tools: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A JSON list of tools in OpenAI's form. You type their results.")
    ] = None,
    temperature: Annotated[float, typer.Option(min=0, metavar="T", help="0 always takes the likeliest token.")] = 0.0,
    top_p: Annotated[float, typer.Option(min=0, max=1, metavar="P", help="Sample from this much probability.")] = 1.0,
    top_k: Annotated[int, typer.Option(min=0, metavar="K", help="Sample from this many tokens. 0: from all.")] = 0,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Makes sampled answers repeatable.")] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The longest answer. Absent: 2,048, or half of the context.")
    ] = None,
    step: served.Step = None,
    best: served.Best = False,
    model: served.BaseModel = None,
    adapter: served.BaseAdapter = None,
    audio_encoder: served.AudioEncoder = None,
    dtype: served.ServedDtype = Dtype.AUTO,
    trust_remote_code: served.TrustRemoteCode = False,
    namespace: Namespace = None,
    context: Context = None,
    local: Local = None,
) -> None:
    """Talk to a run or a model on this machine. Each line of the input is a message."""
    parameters: dict[str, Any] = {"temperature": temperature, "top_p": top_p, "top_k": top_k, "seed": seed}
    parameters |= {"tools": _read_tools(tools)} if tools else {}
    attached = [read_attachment("image", file) for file in image or ()]
    attached += [read_attachment("audio", file) for file in audio or ()]
    job = served.job_named(run_or_model, namespace, context, local)
    say(f"Opening {run_or_model}.")
    with served.using_the_worker("Chatting with a model"), ExitStack() as stack:
        from finetune_client.cli.chat_session import Conversation, talk
        from finetune_worker.commands.chat import open_base, serve_privately
        from finetune_worker.commands.served_models import open_models

        wanted = served.serve_options(step, best, (model, adapter, audio_encoder), dtype, trust_remote_code)
        location, options = stack.enter_context(served.brought_here(run_or_model, job, bool(local), wanted))
        trained, *bases = stack.enter_context(open_models(location, options)).values()
        if base and not bases:
            bases = [stack.enter_context(open_base(location, options, trained))]
        models = [trained, *bases] if base else [trained]
        endpoint = serve_privately(models)
        context_length = min(each.chat.context_length for each in models)
        conversation = Conversation(system, parameters, max_tokens, context_length, attached=attached)
        talk(endpoint, [each.name for each in models], conversation)


def _read_tools(file: Path) -> list[Any]:
    try:
        tools = json.loads(file.read_bytes())
    except OSError as error:
        refuse(f"--tools {file}: {error.strerror}.")
    except ValueError as error:
        refuse(f"--tools {file} is no JSON: {error}.")
    if not isinstance(tools, list):
        refuse(f'--tools {file} should have a list, such as [{{"type": "function", "function": {{"name": "add"}}}}].')
    return tools
