"""The command of a rollout pod's worker container."""

import os
import signal

if __name__ == "__main__":
    # Before the slow imports: a container's first process never gets a signal that it has no handler for.
    signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # This lets the process count vLLM's GPUs without initialising CUDA.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")

    from finetune_worker.replica.service import main

    main()
