"""How fast `finetune submit` and `finetune download` move a large model on the test cluster, beside `kubectl cp`.

python -m benchmarks.transfer [--megabytes 1000] [--rounds 3]

Each side is timed as a whole command. So ours includes its start, its checks, hashing, and starting and removing its
pod, while `kubectl cp` is given a pod that is already running.
"""

import argparse
import json
import os
import shutil
import struct
import subprocess
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from tests.support.cluster import install
from tests.support.cluster.fixtures import jailed_cluster
from tests.support.command import FINETUNE
from tests.support.jobs import manifest
from tests.support.tenant import Tenant

WEIGHTS = "model.safetensors"


def write_model(folder: Path, megabytes: int) -> None:
    """The bytes are random, so that nothing can be compressed."""
    folder.mkdir()
    size = megabytes * 10**6
    header = json.dumps({"weight": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    (folder / "config.json").write_text("{}")
    with (folder / WEIGHTS).open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.writelines(os.urandom(10**6) for _ in range(megabytes))


def timed(user: Tenant, *command: str | Path) -> tuple[float, float]:
    """Returns the seconds, and the process's peak memory in MB."""
    began, peak = time.perf_counter(), 0
    with subprocess.Popen(command, cwd=user.folder, env=user.environment, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None:
            # getrusage would also count this process's memory, which the child had before its exec.
            lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
            peak = next((int(line.split()[1]) for line in lines if line.startswith("VmHWM")), peak)
            time.sleep(0.05)
        assert process.returncode == 0, process.stderr.read()
    return time.perf_counter() - began, peak * 1024 / 1e6


def finish_job(user: Tenant, claim, model: str) -> None:
    """Makes the suspended job one that has finished with the uploaded model, since training one would take hours."""
    result = {"runId": "a", "strategy": "ddp", "data": {"rows": 1}, "checkpoint": ""}
    result["progress"] = {"step": 1, "totalSteps": 1}
    script = f'cd /storage && mkdir -p job && mv {model} job/model && printf %s "$0" > job/result.json'
    claim.execute("sh", "-c", script, json.dumps(result))
    user.cluster.kubectl("wait", "ftj/job", "--for=jsonpath={.status.phase}=Suspended", namespace=user.namespace)
    patch = ("--subresource=status", "--type=merge", '--patch={"status": {"phase": "Succeeded"}}')
    user.cluster.kubectl("patch", "ftj", "job", *patch, namespace=user.namespace)


def one_round(user: Tenant, claim) -> dict[tuple[str, str], tuple[float, float]]:
    kubectl, pod, times = install.kubernetes_tools() / "bin/kubectl", f"{claim.name}-files", {}
    times["Up", "kubectl cp"] = timed(user, kubectl, "cp", "model", f"{pod}:/storage/copy")
    claim.execute("rm", "-r", "/storage/copy")
    times["Up", "finetune"] = timed(user, FINETUNE, "submit", "job.yaml")
    finish_job(user, claim, user.cluster.get("ftj", "job", user.namespace)["spec"]["model"]["path"])
    downloads = {
        "kubectl cp": (kubectl, "cp", f"{pod}:/storage/job/model", "fetched"),
        "finetune": (FINETUNE, "download", "job", "--to", "fetched"),
    }
    for side, command in downloads.items():
        times["Down", side] = timed(user, *command)
        subprocess.run(["cmp", f"model/{WEIGHTS}", f"fetched/{WEIGHTS}"], cwd=user.folder, check=True)
        shutil.rmtree(user.folder / "fetched")
    print(*(f"{way}, {side}: {each[0]:.1f} s, {each[1]:.0f} MB." for (way, side), each in times.items()), flush=True)
    user.finetune("delete", "job")
    claim.execute("rm", "-r", "/storage/job", "/storage/.uploads")
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch, jailed_cluster(Path(scratch)) as cluster:
        cluster.install_operator("--set=replicas=1")
        claim = cluster.claim(namespace := cluster.new_namespace())
        user = Tenant(cluster, namespace, Path(scratch, "laptop"))
        user.environment["KUBECACHEDIR"] = str(Path(scratch, "cache"))
        write_model(user.folder / "model", arguments.megabytes)
        job = manifest(model={"path": "model"}, storage={"claimName": claim.name}, suspend=True)
        (user.folder / "job.yaml").write_text(json.dumps(job))
        rounds = [one_round(user, claim) for _ in range(arguments.rounds)]
    print("| | Command | Seconds | Median MB/s | Of `kubectl cp` | Peak memory |\n|---|---|---|---|---|---|")
    for way, side in rounds[0]:
        seconds, memory = zip(*(each[way, side] for each in rounds), strict=True)
        share = median(each[way, "kubectl cp"][0] for each in rounds) / median(seconds)
        listed, rate = ", ".join(f"{each:.1f}" for each in seconds), arguments.megabytes / median(seconds)
        print(f"| {way} | `{side}` | {listed} | {rate:.0f} | {share:.2f} | {max(memory):.0f} MB |")


if __name__ == "__main__":
    main()
