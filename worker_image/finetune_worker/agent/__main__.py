"""The worker container's command."""

import os
import signal

if __name__ == "__main__":
    # Before the slow imports: a container's first process never gets a signal that it has no handler for.
    signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))

    from finetune_worker.agent.fork_server import warm_up

    # The fork server's imports take most of a pod's start, so they begin before this process does its own.
    warm_up()

    from finetune_worker.agent.service import main

    main()
