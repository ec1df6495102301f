"""Pure functions that build the Kubernetes objects which the operator creates, and that read a pod's status.

Objects are plain dictionaries in the API server's JSON form. Calls to the API server belong in `backends/`.
"""

from typing import Any

from finetune_api import GROUP, WORKER_CONTAINER

Manifest = dict[str, Any]

JOB_NAME_LABEL = f"{GROUP}/job-name"
JOB_UID_LABEL = f"{GROUP}/job-uid"
# Only rollout pods have this label.
ROLE_LABEL, ROLLOUT_ROLE = f"{GROUP}/role", "rollout"
EXCLUDED_NODES_ANNOTATION = f"{GROUP}/avoids"
CONTAINER = WORKER_CONTAINER
STORAGE_PATH = "/storage"
# The claim of the job that model.fromJob names is mounted here, if it differs from the job's own claim.
PARENT_PATH = "/parent"
# The same holds for continueFrom.job.
CONTINUED_PATH = "/continued"
