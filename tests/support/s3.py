"""A real SeaweedFS server on loopback, and a gateway in front of it that can be made to fail."""

import json
import secrets
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.support.cluster import install
from tests.support.cluster.control_plane import LOOPBACK, free_ports
from tests.support.cluster.processes import Servers

# These have the form that Garage demands. The other servers take any.
KEYS = {"AWS_ACCESS_KEY_ID": "GK" + "0" * 24, "AWS_SECRET_ACCESS_KEY": "ab" * 32}
IDENTITIES = {
    "identities": [
        {
            "name": "tester",
            "credentials": [dict(zip(("accessKey", "secretKey"), KEYS.values(), strict=True))],
            "actions": ["Admin", "Read", "Write", "List"],
        }
    ]
}


def weed():
    return install.conda_tools("s3", "seaweedfs==4.18") / "bin/weed"


def weed_arguments(address, ports):
    """For a folder with identities.json. Takes eight ports, of which the first is S3's."""
    services = [f"{name}.port{kind}" for name in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    return [
        *("server", "-dir=.", f"-ip={address}", f"-ip.bind={address}", "-master.telemetry=false", "-master.peers=none"),
        *("-s3", "-s3.port.iceberg=0", "-s3.config=identities.json"),
        *("-master.volumeSizeLimitMB=256", "-volume.max=1000", "-volume.minFreeSpace=0"),
        *(f"-{service}={port}" for service, port in zip(services, ports, strict=True)),
    ]


def environment_for(endpoint):
    return {**KEYS, "AWS_ENDPOINT_URL": endpoint, "AWS_EC2_METADATA_DISABLED": "true"}


class S3Server:
    """A server with the bucket `runs`, which KEYS may use. A subclass says how its program is started."""

    region = "us-east-1"

    def __init__(self, folder):
        self._servers, self._ports = Servers(folder), free_ports(8)
        self.port = self._ports[0]
        # A server dies with the thread that started it.
        self._parent = ThreadPoolExecutor(1)
        self.client = boto3.client(
            "s3",
            endpoint_url=f"http://{LOOPBACK}:{self.port}",
            region_name=self.region,
            config=Config(retries={"total_max_attempts": 1}),
            **{name.lower(): value for name, value in KEYS.items()},
        )

    def command(self):
        """Writes the server's settings into its folder, and returns the command that starts it there."""
        raise NotImplementedError

    def set_up(self):
        """Does what the running server needs before it takes S3's requests."""

    def start(self):
        def stores_files():
            with suppress(ClientError, BotoCoreError):
                if not self.client.list_buckets()["Buckets"]:
                    self.client.create_bucket(Bucket="runs")
                # A new SeaweedFS takes one write, and then holds up the next for about 13 s, or refuses it.
                return [
                    self.client.put_object(Bucket="runs", Key=key, Body=bytes(4096)) for key in ("probe", "a/probe")
                ]
            return None

        self._parent.submit(self._servers.start, "s3", self.command()).result()
        self.set_up()
        self._servers.wait_until(stores_files, type(self).__name__)

    def kill(self):
        self._servers.kill("s3")

    @contextmanager
    def down(self):
        self.kill()
        try:
            yield
        finally:
            self.start()


class SeaweedFS(S3Server):
    def command(self):
        (self._servers.folder / "identities.json").write_text(json.dumps(IDENTITIES))
        return [weed(), *weed_arguments(LOOPBACK, self._ports)]


class _Forwarder(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.fault(self.command, self.path)
        status, headers, answer = fault if isinstance(fault, int) else 503, {}, b""
        if not isinstance(fault, int):
            sent = {name: value for name, value in self.headers.items() if name != "Expect"}
            with suppress(OSError), closing(HTTPConnection(LOOPBACK, self.server.upstream)) as upstream:
                upstream.request(self.command, self.path, body, sent)
                response = upstream.getresponse()
                status, answer = response.status, response.read()
                headers = {name.title(): value for name, value in response.getheaders()}
        self.close_connection = fault in ("no answer", "half an answer")
        if fault != "no answer":
            self.send_response_only(status)
            length = headers.get("Content-Length", 0) if self.command == "HEAD" else len(answer)
            for name, value in {**headers, "Content-Length": length}.items():
                if name != "Transfer-Encoding":
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(answer[: len(answer) // 2] if fault == "half an answer" else answer)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward


class Gateway(ThreadingHTTPServer):
    """`fault` takes a request's method and path. It gives None, a status, "no answer" or "half an answer"."""

    # With the default of 5, the kernel drops some of the connections that many threads open at once.
    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__((LOOPBACK, 0), _Forwarder)
        self.upstream, self.fault = upstream, lambda method, path: None
        self.environment = environment_for(f"http://{LOOPBACK}:{self.server_port}")

    def handle_error(self, *_):
        """Its clients get killed."""


class Bucket:
    """A prefix that is one test's own."""

    def __init__(self, server):
        self.server, self._prefix = server, secrets.token_hex(4)
        self.uri = f"s3://runs/{self._prefix}"
        self.environment = environment_for(f"http://{LOOPBACK}:{server.port}")

    def put(self, local, name):
        for path in Path(local).iterdir() if Path(local).is_dir() else ():
            self.put(path, f"{name}/{path.name}")
        if Path(local).is_file():
            self.server.client.put_object(Bucket="runs", Key=f"{self._prefix}/{name}", Body=Path(local).read_bytes())

    def fetch(self, folder, local):
        shutil.rmtree(local, ignore_errors=True)
        prefix, client = f"{self._prefix}/{folder}/", self.server.client
        for entry in client.list_objects_v2(Bucket="runs", Prefix=prefix).get("Contents", ()):
            path = local / entry["Key"].removeprefix(prefix)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(client.get_object(Bucket="runs", Key=entry["Key"])["Body"].read())
        return local


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seaweedfs")
    server = SeaweedFS(folder)
    server.start()
    yield server
    server.kill()
    shutil.rmtree(folder)


@pytest.fixture
def bucket(s3_server):
    return Bucket(s3_server)


@pytest.fixture
def gateway(s3_server):
    with Gateway(s3_server.port) as gateway:
        threading.Thread(target=gateway.serve_forever, args=(0.02,), daemon=True).start()
        yield gateway
        gateway.shutdown()
