"""Generates the CustomResourceDefinition from the models. `python -m finetune_api.crd` prints it."""

import sys
from decimal import Decimal
from typing import Any

from pydantic.alias_generators import to_camel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema
from ruamel.yaml import YAML

from finetune_api import GROUP, KIND, PLURAL, VERSION
from finetune_api.base import MAX_NAME_LENGTH
from finetune_api.job import FineTuneJob
from finetune_api.spec import WHAT

Schema = dict[str, Any]

PRINTER_COLUMNS = (
    ("Phase", "string", ".status.phase"),
    ("Reason", "string", ".status.reason"),
    ("Step", "string", ".status.summary.step"),
    ("Loss", "string", ".status.summary.loss"),
    ("Remaining", "string", ".status.summary.remaining"),
    ("Strategy", "string", ".status.strategy"),
    ("Nodes", "integer", ".spec.workers.nodes"),
    ("Preemptions", "integer", ".status.preemptions"),
    ("Age", "date", ".metadata.creationTimestamp"),
)


class _SchemaWithRules(GenerateJsonSchema):
    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        result = super().model_schema(schema)
        if rules := getattr(schema["cls"], "rules", ()):
            result["x-kubernetes-validations"] = [{"rule": rule.cel, "message": rule.message} for rule in rules]
        return result


def _structural(node: Schema, definitions: Schema) -> Schema:
    """Rewrites JSON Schema in the subset that Kubernetes accepts."""
    node = {key: value for key, value in node.items() if key != "title" and value is not None}
    if options := node.pop("anyOf", None):
        options = [option for option in options if option != {"type": "null"}]
        node = {**(options[0] if len(options) == 1 else {"x-kubernetes-int-or-string": True}), **node}
    if reference := node.pop("$ref", None):
        return _structural({**definitions[reference.rpartition("/")[2]], **node}, definitions)
    if "default" in node:
        node["default"] = _without_nulls(node["default"])
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if "description" in node:
        node["description"] = " ".join(node["description"].split())
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if exclusive in node:
            node[bound], node[exclusive] = node[exclusive], True
    values = node.pop("additionalProperties", False)
    return {**node, **_children(node, values, definitions)}


def _without_nulls(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_nulls(item) for key, item in value.items() if item is not None}


def _children(node: Schema, values: Schema | bool, definitions: Schema) -> Schema:
    children: Schema = {}
    if values is True:
        children["x-kubernetes-preserve-unknown-fields"] = True
    elif values:
        children["additionalProperties"] = _structural(values, definitions)
    if "items" in node:
        children["items"] = _structural(node["items"], definitions)
    if "properties" in node:
        children["properties"] = {name: _structural(child, definitions) for name, child in node["properties"].items()}
    return children


def _fixed_once_trained(field: str) -> Schema:
    """Returns the CEL rule that refuses an edit of a spec field once the first step has set `status.runId`."""
    new, old = f"self.spec.{field}", f"oldSelf.spec.{field}"
    return {
        "rule": f"!has(oldSelf.status) || !has(oldSelf.status.runId) || "
        f"(has({new}) == has({old}) && (!has({new}) || {new} == {old}))",
        "fieldPath": f".spec.{field}",
        "message": f"spec.{field} is fixed because training has begun; to train something else, use a new job name, "
        "with continueFrom to go on from this job's checkpoint",
    }


def _job_schema() -> Schema:
    generated = FineTuneJob.model_json_schema(schema_generator=_SchemaWithRules)
    schema = _structural(generated, generated.pop("$defs"))
    properties = schema["properties"]
    properties["apiVersion"] = {"type": "string", "description": "The version of this resource's schema."}
    properties["kind"] = {"type": "string", "description": "The kind of this resource."}
    properties["metadata"] = {
        "type": "object",
        "properties": {"name": {"type": "string", "maxLength": MAX_NAME_LENGTH}},
    }
    properties["spec"]["required"].append("storage")
    schema["required"] = ["spec"]
    schema["x-kubernetes-validations"] = [_fixed_once_trained(to_camel(field)) for field in WHAT]

    status = properties["status"]["properties"]
    status["conditions"] |= {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}
    # A default phase would look like an operator's, and hide that no operator is running.
    del status["phase"]["default"], status["lifecycle"]["default"]
    properties["status"]["default"] = {}
    return schema


def custom_resource_definition() -> Schema:
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "additionalPrinterColumns": [
            {"name": name, "type": kind, "jsonPath": path} for name, kind, path in PRINTER_COLUMNS
        ],
        "schema": {"openAPIV3Schema": _job_schema()},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        # Deleting the definition would delete every job, so `helm uninstall` has to leave it.
        "metadata": {"name": f"{PLURAL}.{GROUP}", "annotations": {"helm.sh/resource-policy": "keep"}},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {
                "kind": KIND,
                "plural": PLURAL,
                "singular": KIND.lower(),
                "shortNames": ["ftj"],
                "categories": ["all"],
            },
            "versions": [version],
        },
    }


if __name__ == "__main__":
    yaml = YAML()
    yaml.width = 4096
    yaml.representer.ignore_aliases = lambda _: True
    # Floats are written without an exponent, because YAML 1.1 readers take 1e-08 for text.
    yaml.representer.add_representer(
        float, lambda out, number: out.represent_scalar("tag:yaml.org,2002:float", f"{Decimal(str(number)):f}")
    )
    print("# Generated from crds/finetune_api by `make generate`. Do not edit.")
    yaml.dump(custom_resource_definition(), sys.stdout)
