"""A real MLflow server on loopback, and readers of what each tracker holds: {metric: [(step, value), ...]}."""

import json
import struct
import sys
from collections import defaultdict
from contextlib import suppress

import requests

from tests.support.cluster.control_plane import LOOPBACK, free_ports
from tests.support.cluster.processes import Servers

# Nothing listens there, so whatever W&B tried to send would stay on this machine.
QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_BASE_URL": f"http://{LOOPBACK}:1",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "offline",
}
# The application that `mlflow server` runs, without the supervisor and the job runners around it.
_SERVER = "import sys, mlflow.server; mlflow.server.app.run(sys.argv[1], int(sys.argv[2]))"


class MlflowServer:
    def __init__(self, folder):
        self._servers = Servers(folder)
        (self.port,) = free_ports(1)
        self.uri = f"http://{LOOPBACK}:{self.port}"

    def start(self):
        """Without waiting, so that it starts beside the first client."""
        variables = (
            "MLFLOW_DISABLE_TELEMETRY=true",
            "_MLFLOW_SERVER_FILE_STORE=sqlite:///mlflow.db",
            "_MLFLOW_SERVER_ARTIFACT_ROOT=artifacts",
        )
        self._servers.start("mlflow", ["env", *variables, sys.executable, "-c", _SERVER, LOOPBACK, str(self.port)])

    def wait(self):
        def answers():
            with suppress(requests.ConnectionError):
                return self._call("POST", "experiments/search", json={"max_results": 1})
            return None

        self._servers.wait_until(answers, "MLflow", timeout=400)

    def kill(self):
        self._servers.kill("mlflow")

    def runs(self, experiment):
        found = self._call("POST", "experiments/search", json={"max_results": 1, "filter": f"name = '{experiment}'"})
        ids = [experiment["experiment_id"] for experiment in found.get("experiments", ())]
        return self._call("POST", "runs/search", json={"experiment_ids": ids}).get("runs", []) if ids else []

    def curves(self, experiment):
        curves = {}
        for run in self.runs(experiment):
            for key in (metric["key"] for metric in run["data"].get("metrics", ())):
                wanted = {"run_id": run["info"]["run_id"], "metric_key": key, "max_results": 25_000}
                history = self._call("GET", "metrics/get-history", params=wanted)["metrics"]
                curves[key] = sorted([*curves.get(key, ()), *((point["step"], point["value"]) for point in history)])
        return curves

    def _call(self, method, path, **arguments):
        response = requests.request(method, f"{self.uri}/api/2.0/mlflow/{path}", timeout=400, **arguments)
        response.raise_for_status()
        return response.json()


def tensorboard_events(run_folder):
    """Every event of every file, with nothing purged."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    for path in sorted(run_folder.glob("tensorboard/events*")):
        yield from LegacyEventFileLoader(str(path)).Load()


def tensorboard_curves(run_folder):
    curves = defaultdict(list)
    for event in tensorboard_events(run_folder):
        for value in event.summary.value:
            if value.HasField("simple_value"):
                curves[value.tag].append((event.step, value.simple_value))
    return dict(curves)


def wandb_records(run_folder):
    """Of the one offline file. The library has no reader, and the format is LevelDB's log after a header."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = run_folder.glob("wandb/offline-run-*/*.wandb")
    data, block, header, whole, last = path.read_bytes(), 2**15, 7, 1, 4
    at, record = header, b""
    while at + header <= len(data):
        if (left := block - at % block) < header:
            at += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        record += data[at + header : at + header + length]
        at += header + length
        if kind in (whole, last) and at <= len(data):
            yield Record.FromString(record)
            record = b""


def wandb_values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def wandb_curves(run_folder):
    curves = defaultdict(list)
    for record in wandb_records(run_folder):
        for name, value in wandb_values(record.history.item).items():
            if not name.startswith("_"):
                curves[name].append((record.history.step.num, value))
    return dict(curves)
