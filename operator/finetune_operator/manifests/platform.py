"""The settings from the Helm chart that apply to the pods and NetworkPolicies of all jobs."""

from typing import Any

from finetune_api.base import Document, digest_of
from finetune_operator.manifests import Manifest

# The worker's flags and routes were checked against this version, which the chart names too.
VLLM_IMAGE = "vllm/vllm-openai:v0.32.0"
_POD_SETTINGS = {"worker_defaults", "model_cache_claim", "platform_assigns_uids"}


class WorkerDefaults(Document):
    env: list[Manifest] = []
    pod_template: Manifest = {}


class WorkerProfile(WorkerDefaults):
    resources: Manifest = {}


class NetworkRules(Document):
    enabled: bool = True
    operator_labels: dict[str, str] = {"app.kubernetes.io/name": "finetune-operator"}
    # With None, egress is left to the namespace's own policies.
    egress: list[Manifest] | None = None


class Platform(Document):
    worker_defaults: WorkerDefaults = WorkerDefaults()
    worker_profiles: dict[str, WorkerProfile] = {}
    # Each job's namespace has a claim of this name, which holds the downloaded models.
    model_cache_claim: str | None = None
    # Admission gives each pod its uid and gid, as OpenShift does.
    platform_assigns_uids: bool = False
    vllm_image: str = VLLM_IMAGE
    network_policy: NetworkRules = NetworkRules()
    # An operator that runs in a pod has this namespace and this service account.
    namespace: str | None = None
    service_account: str | None = None

    def digest_for(self, profile: str | None) -> str:
        """Hashes the settings that shape a pod with this profile. Defaults are left out, so a release may add some."""
        values = self.model_dump(mode="json", include=_POD_SETTINGS, exclude_defaults=True)
        if profile in self.worker_profiles:
            values["profile"] = self.worker_profiles[profile].model_dump(mode="json", exclude_defaults=True)
        return digest_of(values)

    def published_for(self, profile: str | None) -> str | None:
        """Returns the settings that shape a pod with this profile as JSON, or None if all are defaults."""
        included: dict[str, Any] = dict.fromkeys(_POD_SETTINGS, True)
        if profile in self.worker_profiles:
            included["worker_profiles"] = {profile: True}
        text = self.model_dump_json(include=included, exclude_defaults=True)
        return None if text == "{}" else text
