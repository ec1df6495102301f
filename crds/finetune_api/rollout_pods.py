"""How the two containers of a rollout pod with `engine: vllm` find each other.

vLLM's image has none of this project's code, and its flags depend on the model, which only the worker's container can
read. So vLLM's container waits for a launcher that the worker's container writes into a folder that both mount.
"""

VLLM_CONTAINER = "vllm"
# Both containers mount one emptyDir here. It holds the launcher, vLLM's Unix socket, and the policy's versions.
VLLM_VOLUME, VLLM_FOLDER = "vllm", "/vllm-exchange"
LAUNCHER_FILE = "launch.py"

# The worker's container gets these variables, and then leaves it to the other container to start vLLM.
WORKER_VARIABLES = {"FINETUNE_VLLM_FOLDER": VLLM_FOLDER}

# A container's first process never gets a signal that it has no handler for, hence the trap.
_WAIT_AND_LAUNCH = 'trap "exit 143" TERM; until [ -e "$0" ]; do sleep 0.2; done; exec python3 -I "$0"'
# This needs no variables of its own but HOME and USER. It ends when the worker's container does.
VLLM_COMMAND = ("sh", "-c", _WAIT_AND_LAUNCH, f"{VLLM_FOLDER}/{LAUNCHER_FILE}")
