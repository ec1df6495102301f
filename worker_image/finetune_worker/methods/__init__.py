"""The objectives. `spec.method` names a module here, whose METHOD implements `seam.Method`."""

import importlib

from finetune_api.spec import Spec
from finetune_worker.seam import Method


def create(spec: Spec) -> Method:
    return importlib.import_module(f"{__name__}.{spec.method}").METHOD()
