"""What each answer of the Hub means for a job, against a Hub on loopback."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from finetune_api.what import Model
from finetune_worker.errors import HubUnavailable, InvalidModel
from finetune_worker.model.files import locate
from finetune_worker.places import Inputs


@pytest.fixture
def hub(monkeypatch, tmp_path):
    class Refuser(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(self.server.status)

    with HTTPServer(("127.0.0.1", 0), Refuser) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "error"),
    [(401, InvalidModel), (403, InvalidModel), (404, InvalidModel), (429, HubUnavailable), (503, HubUnavailable)],
)
def test_only_a_clear_no_fails_the_job(hub, tmp_path, status, error):
    hub.status = status
    with pytest.raises(error, match="org/model"):
        locate(Model(name="org/model"), Inputs(str(tmp_path), tmp_path))


def test_a_path_given_as_a_name_is_explained(hub, tmp_path):
    with pytest.raises(InvalidModel, match=r"use model\.path for a folder"):
        locate(Model(name="./models/base"), Inputs(str(tmp_path), tmp_path))


def test_offline_mode_is_not_waited_for(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InvalidModel, match="HF_HUB_OFFLINE"):
        locate(Model(name="org/model"), Inputs(str(tmp_path), tmp_path))
