"""Base classes and field types shared by the spec, the status and the messages."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator
from pydantic.alias_generators import to_camel

# A job's name has to leave room for a pod's suffix within a host name's 63 characters.
MAX_NAME_LENGTH = 40
NAME_PATTERN = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$"
FUNCTION_NAME_PATTERN = "^[A-Za-z0-9][-_.A-Za-z0-9]*$"
ENTRYPOINT_PATTERN = r"^[^\s:/.]+(\.[^\s:/.]+)*:[^\s:/.]+(\.[^\s:/.]+)*$"
REQUIREMENT_PATTERN = r"^[^-\s]"


class Document(BaseModel):
    """A JSON object with camelCase keys. Unknown keys are ignored, so that older and newer releases can talk."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
        allow_inf_nan=False,
    )

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)

    def to_json(self) -> str:
        return self.model_dump_json(exclude_none=True)


@dataclass(frozen=True)
class Rule:
    """One constraint across fields, stated for the API server (CEL) and for the command line (Python)."""

    message: str
    cel: str
    holds: Callable[[Any], object]
    # The command line appends this to the message. The API server's message cannot depend on the values.
    advice: Callable[[Any], str] = lambda _: ""


NAME_OR_PATH = Rule(
    "set exactly one of name and path",
    "has(self.name) != has(self.path)",
    lambda self: (self.name is None) != (self.path is None),
)


class Section(Document):
    """A block of a job's spec. It is as strict as the API server, so that both refuse the same files."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, validate_by_name=False)
    rules: ClassVar[tuple[Rule, ...]] = ()

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_null(cls, value: object) -> object:
        if value is None:
            raise ValueError("has no value; give it one ({} for a block of defaults), or leave it out")
        return value

    @model_validator(mode="after")
    def _check_rules(self) -> Self:
        for rule in self.rules:
            if not rule.holds(self):
                advice = rule.advice(self)
                raise ValueError(f"{rule.message}.{advice}" if advice else rule.message)
        return self

    def digest(self, fields: set[str]) -> str:
        """Hashes the given fields. Defaults are left out, so that a release may add fields and keep the digest."""
        return digest_of(self.model_dump(mode="json", include=fields, exclude_defaults=True))


def digest_of(values: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:12]


def _whole_number(value: object) -> object:
    # kubectl sends 1e3 and 1000.0 as integers.
    return int(value) if isinstance(value, float) and value.is_integer() else value


WHOLE = BeforeValidator(_whole_number)
Count = Annotated[int, Field(ge=0, le=2**31 - 1), WHOLE]
Positive = Annotated[int, Field(ge=1, le=2**31 - 1), WHOLE]
Name = Annotated[str, Field(min_length=1, max_length=253)]
Location = Annotated[str, Field(min_length=1, max_length=4096)]
FunctionName = Annotated[str, Field(max_length=63, pattern=FUNCTION_NAME_PATTERN)]
PythonSource = Annotated[str, Field(min_length=1, max_length=2**16)]
Entrypoint = Annotated[str, Field(max_length=253, pattern=ENTRYPOINT_PATTERN)]
