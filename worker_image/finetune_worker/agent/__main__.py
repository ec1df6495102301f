"""The worker container's command."""

import os
import signal

if __name__ == "__main__":
    # Before the slow imports: a container's first process never gets a signal that it has no handler for.
    signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))

    from finetune_worker.agent.service import main

    main()
