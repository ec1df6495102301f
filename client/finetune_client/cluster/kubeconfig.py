"""Finds the cluster, the credentials and the namespace as kubectl does."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kubernetes import config
from kubernetes.client import Configuration
from kubernetes.config.kube_config import KubeConfigLoader, KubeConfigMerger
from urllib3 import HTTPHeaderDict

from finetune_client.errors import FinetuneError, NoCluster

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


@dataclass(frozen=True)
class KubeContext:
    name: str
    namespace: str
    configuration: Any
    # The library ignores a kubeconfig's `as` and `as-groups`, and would act with more rights than kubectl does.
    impersonation: tuple[tuple[str, str], ...] = ()

    @classmethod
    def load(cls, name: str | None) -> "KubeContext":
        paths = _paths()
        try:
            merger = KubeConfigMerger(paths)
            if merger.config is None and not name and "KUBERNETES_SERVICE_HOST" in os.environ:
                config.load_incluster_config(configuration := Configuration())
                return cls("in-cluster", _OWN_NAMESPACE.read_text().strip(), configuration)
            return cls._from(merger, name, paths)
        except FinetuneError:
            raise
        # For a malformed file the library raises whatever its parser or its own look-ups do.
        except Exception as error:
            problem = " ".join(str(error).split())[:300]
            raise FinetuneError(f"The kubeconfig {paths} cannot be used ({problem}): correct it.") from None

    @classmethod
    def _from(cls, merger: Any, name: str | None, paths: str) -> "KubeContext":
        if merger.config is None:
            raise NoCluster(
                f"There is no Kubernetes context, since {paths} does not exist: set KUBECONFIG to your cluster's "
                "file, or use `finetune run` for this machine."
            )
        known = _names_in(merger)
        # The first file that has a current context wins, whereas the library would take the last.
        name = name or next(filter(None, (each.get("current-context") for each in merger.config_files.values())), None)
        if name is None or name not in known:
            missing = f"no context {name}" if name else "no current context"
            cure = f"choose one with --context ({', '.join(known)})" if known else "add your cluster's to it"
            raise FinetuneError(f"The kubeconfig {paths} has {missing}: {cure}.")
        loader = KubeConfigLoader(merger.config, active_context=name, config_base_path=None)
        loader.load_and_set(configuration := Configuration())
        context = loader.current_context["context"]
        users = {each["name"]: each.value.get("user") for each in _all(merger, "users")}
        user = users.get(context.get("user")) or {}
        headers = [("Impersonate-User", user["as"])] if user.get("as") else []
        headers += [("Impersonate-Group", group) for group in user.get("as-groups", ())]
        return cls(name, context.get("namespace") or "default", configuration, tuple(headers))

    def headers(self) -> HTTPHeaderDict:
        """Returns the headers that say who calls, with a token that is renewed when it has expired."""
        headers = HTTPHeaderDict(self.impersonation)
        if token := self.configuration.get_api_key_with_prefix("BearerToken", alias="authorization"):
            headers["Authorization"] = token.strip()
        return headers


def context_names() -> list[str]:
    merger = KubeConfigMerger(_paths())
    return _names_in(merger) if merger.config else []


def _paths() -> str:
    return os.environ.get("KUBECONFIG") or "~/.kube/config"


def _all(merger: Any, section: str) -> list[Any]:
    return merger.config.value[section]


def _names_in(merger: Any) -> list[str]:
    return [each["name"] for each in _all(merger, "contexts")]
