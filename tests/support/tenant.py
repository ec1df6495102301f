"""A user who has only one namespace's `edit` role, and a folder to work in."""

import json
import os
import subprocess
from contextlib import contextmanager

from finetune_client import Client
from tests.support.command import FINETUNE
from tests.support.waiting import wait_for


class Tenant:
    def __init__(self, cluster, namespace, folder, role="edit"):
        self.cluster, self.namespace, self.folder = cluster, namespace, folder
        self.kubeconfig = folder.with_name(f"{folder.name}.kubeconfig")
        folder.mkdir(exist_ok=True)
        name, binding = f"user-{role}", f"--serviceaccount={namespace}:user-{role}"
        cluster.kubectl("create", "serviceaccount", name, namespace=namespace)
        cluster.kubectl("create", "rolebinding", name, f"--clusterrole={role}", binding, namespace=namespace)
        token = cluster.kubectl("create", "token", name, namespace=namespace).stdout.strip()
        config = json.loads(cluster.kubectl("config", "view", "--minify", "--flatten", "--output=json").stdout)
        config["users"][0]["user"], config["contexts"][0]["context"]["namespace"] = {"token": token}, namespace
        self.kubeconfig.write_text(json.dumps(config))
        self.environment = os.environ | {"KUBECONFIG": str(self.kubeconfig)}
        # A role that the chart has just brought takes a moment to be aggregated.
        may_list = (
            "auth",
            "can-i",
            "list",
            "finetunejobs.finetune.dev",
            f"--as=system:serviceaccount:{namespace}:{name}",
        )
        wait_for(lambda: cluster.kubectl(*may_list, namespace=namespace, check=False).returncode == 0, "the role")

    def client(self, monkeypatch, **options):
        monkeypatch.setenv("KUBECONFIG", str(self.kubeconfig))
        monkeypatch.chdir(self.folder)
        return Client(**options)

    def finetune(self, *arguments, exit_code=0, input=None):
        options = {"cwd": self.folder, "env": self.environment, "capture_output": True, "text": True, "timeout": 400}
        done = subprocess.run([FINETUNE, *arguments], input=input, **options)
        assert done.returncode == exit_code, done.stderr
        return done

    @contextmanager
    def running(self, *arguments):
        """Yields the command's process, whose `printed()` returns its output so far."""
        log = self.folder.with_name(f"{arguments[0]}.log")
        options = {"cwd": self.folder, "env": self.environment, "stderr": subprocess.STDOUT}
        with log.open("w") as output, subprocess.Popen([FINETUNE, *arguments], stdout=output, **options) as process:
            process.printed = log.read_text
            try:
                yield process
            finally:
                process.kill()

    @property
    def helpers(self):
        """The pods and batch Jobs that the client has made, and the jobs that it made only to learn the image."""
        names = self.cluster.kubectl("get", "pods,jobs,ftj", "--output=name", namespace=self.namespace).stdout.split()
        return [name for name in names if "/finetune-" in name]
