"""Loads the libraries once, in the fork server that ranks are forked from, so that a new attempt starts at once.

That process must stay single-threaded and never touch CUDA: neither survives a fork.
"""

import gc
import importlib
import os
import signal
import warnings

from finetune_api.spec import METHODS
from finetune_worker.common.processes import die_with_parent, name_process

die_with_parent()
name_process("rank-factory")
# A signal to the whole process group is for the agent to handle. The ranks would die with this process.
signal.signal(signal.SIGTERM, signal.SIG_IGN)
# This lets libraries ask whether there is a GPU without initialising CUDA.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
# Micro-batches differ in size, which would fragment fixed segments. torch reads only the first of these names that
# is set, and may do so on import.
if not any(f"PYTORCH_{kind}ALLOC_CONF" in os.environ for kind in ("CUDA_", "HIP_", "")):
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
# numpy and pyarrow would each start threads on import.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("JE_ARROW_MALLOC_CONF", "background_thread:false")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
warnings.simplefilter("ignore", FutureWarning)

# Imports leave little garbage, and looking for it would add a second to them.
gc.disable()
for module in (
    "finetune_worker.trainer.rank",
    *(f"finetune_worker.methods.{method}" for method in METHODS),
    "finetune_worker.strategies.ddp",
    "finetune_worker.strategies.fsdp",
    # The first optimizer and the first model would otherwise load these.
    "finetune_worker.compat.eager_dynamo",
    "transformers.models.llama.modeling_llama",
    # The store imports this only when it opens a bucket.
    "boto3",
):
    importlib.import_module(module)

# Each does a third of a second's work on its first use: a table of patterns, and importing pandas if it is there.
importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
importlib.import_module("pyarrow").array([0]).to_numpy()

# Freezing keeps the collector from writing to, and so copying, the pages that ranks share with this process.
gc.freeze()
gc.enable()
