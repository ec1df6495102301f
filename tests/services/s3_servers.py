"""MinIO and Garage on loopback."""

import secrets

from tests.support.cluster import install
from tests.support.cluster.control_plane import LOOPBACK
from tests.support.cluster.processes import run
from tests.support.s3 import KEYS, S3Server


class MinIO(S3Server):
    def command(self):
        program = install.conda_tools("minio", "minio-server==2025.01.20.14.49.07") / "bin/minio"
        user, password = KEYS.values()
        settings = {"ROOT_USER": user, "ROOT_PASSWORD": password, "BROWSER": "off", "UPDATE": "off"}
        variables = [f"MINIO_{name}={value}" for name, value in settings.items()]
        address = f"--address={LOOPBACK}:{self.port}"
        return [
            "env",
            "--ignore-environment",
            f"HOME={self._servers.folder}",
            *variables,
            program,
            "server",
            address,
            "data",
        ]


class Garage(S3Server):
    """One node, with the region that Garage's own guide gives it."""

    region = "garage"

    def command(self):
        program = install.conda_tools("garage", "garage==2.2.0") / "bin/garage"
        folder, rpc = self._servers.folder, f"{LOOPBACK}:{self._ports[1]}"
        (folder / "garage.toml").write_text(f"""
            metadata_dir = "{folder}/metadata"
            data_dir = "{folder}/data"
            db_engine = "sqlite"
            replication_factor = 1
            rpc_bind_addr = "{rpc}"
            rpc_public_addr = "{rpc}"
            rpc_secret = "{secrets.token_hex(32)}"
            [s3_api]
            s3_region = "{self.region}"
            api_bind_addr = "{LOOPBACK}:{self.port}"
        """)
        self._garage = (program, "--config", folder / "garage.toml")
        return [*self._garage, "server"]

    def set_up(self):
        self._servers.wait_until(lambda: run(*self._garage, "status", check=False).returncode == 0, "Garage's node")
        node = run(*self._garage, "node", "id", "--quiet").stdout.partition("@")[0]
        key, secret = KEYS.values()
        for arguments in (
            f"layout assign --zone=here --capacity=10G {node}",
            "layout apply --version=1",
            f"key import --yes {key} {secret}",
            "bucket create runs",
            f"bucket allow --read --write --owner --key={key} runs",
        ):
            run(*self._garage, *arguments.split())
