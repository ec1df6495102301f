"""Strikes jobs with random faults, and checks that each ends with an undisturbed run's losses and weights.

python -m benchmarks.soak [--faults 20] [--seed 0] [--engine ddp] [--method sft]    on two real kubelets
python -m benchmarks.soak --agent [--faults 20] [--seed 0]    only the agent's job, on the kubelets
python -m benchmarks.soak --local [--faults 100] [--seed 0] [--engine ddp] [--nodes 2]    under `finetune run`

On the kubelets each engine and method has a job. Unless some are chosen, a last job trains an agent on rollout pods,
and must run no stored episode again. The seed fixes the faults and their delays. What a rank is doing at that moment
still varies with the machine.
"""

import argparse
import os

from benchmarks.soak import cluster, local
from finetune_api.spec import METHODS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--local", action="store_true")
    parser.add_argument("--agent", action="store_true")
    parser.add_argument("--faults", type=int, help="for each job")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--engine", action="append", choices=cluster.ENGINES, help="may be repeated")
    parser.add_argument("--method", action="append", choices=METHODS, help="may be repeated; on the kubelets only")
    parser.add_argument("--nodes", type=int, default=2, help="with --local only")
    arguments = parser.parse_args()
    os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    if arguments.local:
        for engine in arguments.engine or ["ddp"]:
            local.soak(engine, arguments.nodes, arguments.faults or 100, arguments.seed)
        return
    if not arguments.agent:
        engines, methods = arguments.engine or list(cluster.ENGINES), arguments.method or list(METHODS)
        cluster.soak(engines, methods, arguments.faults or 20, arguments.seed)
    if arguments.agent or not (arguments.engine or arguments.method):
        cluster.soak_agent(arguments.faults or 20, arguments.seed)


if __name__ == "__main__":
    main()
