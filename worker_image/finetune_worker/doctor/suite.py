"""The process that runs the checks in order. It sends its supervisor a line of JSON as each begins and ends."""

import asyncio
import os
import sys
from functools import partial
from pathlib import Path

from finetune_worker.agent.fork_server import warm_up
from finetune_worker.common.processes import die_with_parent, name_process
from finetune_worker.doctor.checks import CheckRunner
from finetune_worker.doctor.engines import check_engines
from finetune_worker.doctor.machine import check_all_reduce, check_machine
from finetune_worker.doctor.results import CheckReport, DoctorOptions
from finetune_worker.doctor.speed import check_speed
from finetune_worker.doctor.supervisor import LOG_FILE
from finetune_worker.doctor.workload import SMALL, for_memory


async def _run_checks(runner: CheckRunner, options: DoctorOptions, scratch: Path) -> None:
    if not (machine := await check_machine(runner, scratch)):
        runner.skip("training", "It needs the libraries and the devices.")
        return
    await runner.run("all-reduce", partial(check_all_reduce, machine, options.small))
    await check_engines(runner, machine, options.engines)
    if options.speed:
        workload = SMALL if options.small else for_memory(machine.free_gpu_memory)
        await check_speed(runner, machine, workload, options.compiled)


def main() -> None:
    options, scratch, deadline = DoctorOptions.model_validate_json(sys.argv[1]), Path(sys.argv[2]), float(sys.argv[3])
    die_with_parent()
    name_process("doctor")
    # Libraries print on stdout too, so the results get a descriptor that no child inherits.
    results = os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding="utf-8")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def publish(check: CheckReport) -> None:
        print(check.to_json(), file=results, flush=True)

    warm_up()
    runner = CheckRunner(options.time_limit, deadline, scratch / LOG_FILE, publish)
    asyncio.new_event_loop().run_until_complete(_run_checks(runner, options, scratch))
    # An orderly exit would wait for any thread or process that has hung.
    os._exit(0)


if __name__ == "__main__":
    main()
