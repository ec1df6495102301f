"""Describes the commands, variables, schemas and Python names of whichever version is installed.

The tests call it on today's code. `record.py` runs it as a script in a release's environment, with job files as its
arguments, so it imports nothing from the tests.
"""

import ast
import enum
import functools
import importlib
import inspect
import json
import pkgutil
import sys
from importlib.metadata import entry_points
from pathlib import Path

import typer
from pydantic import BaseModel

import finetune_api
from finetune_api.crd import custom_resource_definition
from finetune_api.messages import Assignment, Report

try:
    from finetune_client.cli.job_file import load_job
except ModuleNotFoundError:  # The first release had its commands in the operator's package.
    from finetune_operator.cli.job_file import load_job

SEAM = "finetune_worker.seam"
_SETTINGS = {"operator": "finetune_operator.settings", "node agent": "finetune_worker.agent.settings"}
_PROTOCOLS = ("__init__", "__call__", "__len__", "__getitem__", "__iter__")


def finetune_app():
    (script,) = entry_points(group="console_scripts", name="finetune")
    return script.load()


def commands():
    """Returns each command's parameters: an option under each of its spellings, and an argument under its position."""
    found = {}
    for name, command in typer.main.get_command(finetune_app()).commands.items():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        options = [each for each in command.params if each not in arguments]
        named = {f"argument {number}": argument for number, argument in enumerate(arguments, 1)}
        named |= {spelling: option for option in options for spelling in (*option.opts, *option.secondary_opts)}
        found[name] = {spelling: _describe_parameter(parameter) for spelling, parameter in named.items()}
    return found


def _describe_parameter(parameter):
    kind = parameter.type_descriptor.annotation
    return {
        "required": parameter.required,
        "default": _plain(parameter.default),
        "takesValue": not getattr(parameter, "is_flag", False),
        "repeats": parameter.multiple,
        "choices": {choice.value: True for choice in kind} if isinstance(kind, enum.EnumType) else {},
    }


def variables():
    """Returns the environment variables that the operator and the node agent read."""
    found = {}
    for program, module in _SETTINGS.items():
        # The class's name differs between releases.
        members = vars(importlib.import_module(module)).values()
        (settings,) = (each for each in members if hasattr(each, "model_fields") and each.__module__ == module)
        found[program] = {}
        for name, field in settings.model_fields.items():
            variable = field.validation_alias or f"{settings.model_config['env_prefix']}{name}".upper()
            # The default image is named after the version, and a factory's value depends on the machine.
            varies = field.default_factory or field.is_required() or name == "worker_image"
            found[program][variable] = {"required": field.is_required()}
            found[program][variable] |= {} if varies else {"default": _plain(field.default)}
    return found


def meaning_of(job_file):
    """Returns a job's values after defaults, and what is derived from them and stored or sent."""
    spec = load_job(Path(job_file), []).spec
    return {
        "spec": spec.to_dict(),
        "learningRate": spec.learning_rate,
        "processes": spec.workers.processes,
        # A running attempt holds these two in its status, and is restarted if they come out differently.
        "whatDigest": spec.what_digest,
        "howDigest": spec.how_digest,
    }


def message_schemas():
    return {model.__name__: model.model_json_schema() for model in (Assignment, Report)}


def public_names():
    """Returns what each of finetune_api's modules defines, and all that the seam takes from the worker too."""
    modules = [
        finetune_api.__name__,
        *(f"finetune_api.{each.name}" for each in pkgutil.iter_modules(finetune_api.__path__)),
    ]
    found = {}
    for module in (*modules, SEAM):
        found[module] = []
        for statement in _source_of(module).body:
            if isinstance(statement, ast.ClassDef | ast.FunctionDef):
                found[module].append(statement.name)
            elif isinstance(statement, ast.Assign | ast.AnnAssign):
                found[module] += [node.id for node in _assigned_in(statement, ast.Name)]
            elif isinstance(statement, ast.ImportFrom) and statement.module.startswith("finetune_worker"):
                found[module] += [alias.asname or alias.name for alias in statement.names]
    return {module: [name for name in names if not name.startswith("_")] for module, names in found.items()}


def describe_names(module, names):
    """Returns, by dotted name, each of these that the module has, and each public member of those that are classes."""
    loaded, found = importlib.import_module(module), {}
    for name in filter(functools.partial(hasattr, loaded), names):
        value = getattr(loaded, name)
        found[name] = _describe_value(value)
        if inspect.isclass(value) and _is_ours(value):
            found[name] = {"abstract": sorted(getattr(value, "__abstractmethods__", ()))}
            found |= {f"{name}.{member}": description for member, description in _members(value).items()}
    return found


def _members(kind):
    found = {}
    for base in filter(_is_ours, reversed(kind.__mro__)):
        (source,) = (node for node in _source_of(base.__module__).body if getattr(node, "name", "") == base.__name__)
        # An attribute that only instances have shows nowhere but in the source.
        attributes = [node.attr for node in _assigned_in(source, ast.Attribute) if ast.unparse(node.value) == "self"]
        for name in (*attributes, *inspect.get_annotations(base), *vars(base)):
            if name in _PROTOCOLS or not name.startswith("_"):
                found[name] = _describe_value(getattr(kind, name, None))
    if issubclass(kind, BaseModel):
        found |= {name: {"key": field.alias} for name, field in kind.model_fields.items()}
        found["__init__"] = {"parameters": _parameters(kind)}
    return dict(sorted(found.items()))


def _describe_value(value):
    return {"parameters": _parameters(value)} if inspect.isfunction(value) or inspect.ismethod(value) else {}


def _parameters(function):
    """Returns the parameters as Python writes them, without types. A default that is no plain value is `...`."""
    written = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(each.startswith("*") for each in written):
            written.append("*")
        if parameter.default is not parameter.empty:
            is_plain = isinstance(parameter.default, str | int | float | None)
            written.append(f"{parameter.name}={repr(parameter.default) if is_plain else '...'}")
        else:
            written.append(str(parameter.replace(annotation=parameter.empty)))
    return ", ".join(written)


@functools.cache
def _source_of(module):
    return ast.parse(inspect.getsource(importlib.import_module(module)))


def _assigned_in(tree, kind):
    return [node for node in ast.walk(tree) if isinstance(node, kind) and isinstance(node.ctx, ast.Store)]


def _is_ours(kind):
    return kind.__module__.startswith("finetune_")


def _plain(value):
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    return json.loads(json.dumps(value, default=str))


if __name__ == "__main__":
    inventory = {
        "commands": commands(),
        "variables": variables(),
        "job-files": {name: meaning_of(name) for name in sys.argv[1:]},
        "crd": custom_resource_definition(),
        "messages": message_schemas(),
        "python": {module: describe_names(module, names) for module, names in public_names().items()},
    }
    json.dump(inventory, sys.stdout)
