"""job.json in a run folder: how this machine ran the job, which run.json leaves out and `finetune continue` keeps."""

import json
from contextlib import suppress
from typing import Any

from finetune_api.spec import FOR_THE_OPERATOR, ROLLOUT_POD_FIELDS, WHAT, Spec
from finetune_client.run_folder import RunFolder

FILE = "job.json"
# The fields for pods, and a tracker's address, may hold secrets.
_LEFT_OUT: dict[str, Any] = {
    **dict.fromkeys((*WHAT, *FOR_THE_OPERATOR), True),
    "workers": {"profile", "image", "resources", "env", "env_from", "pod_template"},
    "rollouts": set(ROLLOUT_POD_FIELDS),
}


def write_settings(folder: RunFolder, spec: Spec) -> None:
    settings = spec.model_dump(mode="json", exclude=_LEFT_OUT, exclude_defaults=True, exclude_none=True)
    if "@" in (mlflow := settings.get("tracking", {}).get("mlflow", {})).get("uri", ""):
        del mlflow["uri"]
    if settings != read_settings(folder):
        folder.write(FILE, json.dumps({"spec": settings}, indent=2).encode())


def read_settings(folder: RunFolder) -> dict[str, Any]:
    """A run that a cluster or the first release made has none, and neither has one with only defaults."""
    with suppress(FileNotFoundError, ValueError, LookupError, TypeError):
        return dict(json.loads(folder.read(FILE))["spec"])
    return {}
