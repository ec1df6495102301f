"""The worker fetches only what it needs from a Hub on loopback, and explains each of that Hub's refusals."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from finetune_api.spec import Spec
from finetune_api.what import Model
from finetune_worker.common.errors import HubUnavailable, InvalidModel
from finetune_worker.models import scoring_models
from finetune_worker.models.download_size import download_bytes
from finetune_worker.models.files import locate
from finetune_worker.run.identity import Identity, PinnedCommits, defining_fields
from finetune_worker.storage.paths import Inputs
from tests.support.jobs import manifest

TOKEN = "hf_test"
MODEL = dict.fromkeys(["config.json", "tokenizer.json", "model.safetensors", "pytorch_model.bin", "code.py"], "{}")
ADAPTER = dict.fromkeys(["adapter_config.json", "adapter_model.safetensors", "optimizer.pt"], "{}")
OLD, NEW = "a" * 40, "b" * 40


class Hub(BaseHTTPRequestHandler):
    """A Hub that, like the real one, lists a gated repository's files to anyone and serves them only for the token."""

    def do_GET(self):
        server = self.server
        path = self.path.partition("?")[0].removeprefix("/api/models")
        name, action, revision, file = re.fullmatch(r"/([^/]+/[^/]+)/?(\w*)/?([^/]*)/?(.*)", path).groups()
        if server.status or name not in server.repositories:
            return self.answer(server.status or 404)
        if server.missing and re.search(server.missing, path):
            return self.answer(404)
        commit = revision if revision in (OLD, NEW) else server.main
        # Each commit has other files, of which an index has to stay JSON.
        files = {
            each: (text if "index" in each else f"{text} {commit}").encode()
            for each, text in server.repositories[name].items()
        }
        hashes = {each: hashlib.sha1(data).hexdigest() for each, data in files.items()}
        if action == "tree":
            listed = [{"type": "file", "path": each, "size": len(files[each]), "oid": hashes[each]} for each in files]
            return self.answer(200, json.dumps(listed).encode())
        if action != "resolve":
            about = {
                "id": name,
                "sha": commit,
                "siblings": [{"rfilename": each, "size": len(files[each])} for each in files],
            }
            return self.answer(200, json.dumps(about).encode())
        if server.gated and (given := self.headers["Authorization"]) != f"Bearer {TOKEN}":
            return self.answer(403 if given else 401, headers={"X-Error-Code": "GatedRepo"})
        if file not in files:
            return self.answer(404)
        return self.answer(200, files[file], {"X-Repo-Commit": commit, "ETag": f'"{hashes[file]}"'})

    do_HEAD = do_GET

    def answer(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_arguments):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.status, server.gated, server.main, server.missing = None, False, OLD, None
        server.repositories = {"org/model": MODEL, "org/adapter": ADAPTER}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        template = f"{constants.ENDPOINT}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "error"),
    [(401, InvalidModel), (403, InvalidModel), (404, InvalidModel), (429, HubUnavailable), (503, HubUnavailable)],
)
def test_only_a_definite_refusal_fails_the_job(hub, tmp_path, status, error):
    hub.status = status
    with pytest.raises(error, match="org/model"):
        locate(Model(name="org/model"), Inputs(str(tmp_path), tmp_path))


def test_an_audio_encoder_keeps_its_commit_and_counts_in_the_download(hub, tmp_path):
    inputs = Inputs(str(tmp_path), tmp_path)
    hub.repositories["org/whisper"] = MODEL | {"preprocessor_config.json": "{}", "flax_model.msgpack": "{}"}
    model = Model.model_validate({"name": "org/model", "audioEncoder": {"name": "org/whisper"}})
    assert download_bytes(model, inputs) == 2 * download_bytes(Model(name="org/model"), inputs) > 0
    unweighted = locate(model, inputs, weights=False).audio_encoder
    assert {path.name for path in unweighted.folder.iterdir()} == {"config.json", "preprocessor_config.json"}

    hub.main = NEW
    encoder = locate(model, inputs, PinnedCommits(audio_encoder=OLD)).audio_encoder
    assert (encoder.commit, locate(model, inputs).audio_encoder.commit) == (OLD, NEW)
    assert (encoder.folder / "model.safetensors").exists()
    assert not [*encoder.folder.glob("*.bin"), *encoder.folder.glob("*.msgpack")]
    with pytest.raises(InvalidModel, match=r"model\.audioEncoder\.name org/absent"):
        locate(Model.model_validate({"name": "org/model", "audioEncoder": {"name": "org/absent"}}), inputs)


def test_a_teacher_keeps_its_commit_unless_the_job_names_another_revision(hub, tmp_path):
    def job(**teacher):
        distill = {"teacher": {"name": "org/model", **teacher}}
        return Spec.model_validate(manifest(method="distill", distill=distill)["spec"])

    inputs = Inputs(str(tmp_path), tmp_path)
    pins = scoring_models.pins_of(scoring_models.locate_all(job(), inputs))
    run, hub.main = Identity.model_construct(spec=defining_fields(job()), scoring_models=pins), NEW
    located = (scoring_models.locate_all(each, inputs, run)["distill.teacher"] for each in (job(), job(revision=NEW)))
    assert [files.commit for files in located] == [OLD, NEW]


def test_the_size_of_a_download_is_that_of_one_format_of_the_weights(hub, tmp_path):
    inputs, shards = (
        Inputs(str(tmp_path), tmp_path),
        {"model-1.safetensors": "a" * 59, "model-2.safetensors": "b" * 159},
    )
    hub.repositories["org/large"] = {"pytorch_model.bin": "c" * 999, "consolidated.safetensors": "d" * 999, **shards}
    assert download_bytes(Model(name="org/large"), inputs) == 100 + 200
    assert download_bytes(Model(name="org/missing"), inputs) == download_bytes(Model(path="base"), inputs) == 0


def test_a_path_given_as_a_name_is_explained(hub, tmp_path):
    with pytest.raises(InvalidModel, match=r"use model\.path for a folder"):
        locate(Model(name="./models/base"), Inputs(str(tmp_path), tmp_path))


def test_offline_mode_is_not_waited_for(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InvalidModel, match="HF_HUB_OFFLINE"):
        locate(Model(name="org/model"), Inputs(str(tmp_path), tmp_path))


def fetch(tmp_path, pins=None, weights=True, **model):
    return locate(Model.model_validate({"name": "org/model", **model}), Inputs(str(tmp_path), tmp_path), pins, weights)


def names(files):
    return {path.name for path in files.folder.iterdir()}


@pytest.mark.parametrize(
    ("options", "more"),
    [
        ({"weights": False}, set()),
        ({}, {"model.safetensors"}),
        ({"weights": False, "trustRemoteCode": True}, {"code.py"}),
    ],
)
def test_only_what_is_needed_is_fetched(hub, tmp_path, options, more):
    assert names(fetch(tmp_path, **options)) == {"config.json", "tokenizer.json", *more}


def test_the_other_small_files_are_fetched_for_the_export_and_code_only_if_it_is_referred_to(hub, tmp_path):
    more = ["LICENSE", "additional_chat_templates/rag.jinja", "README.md", "model.gguf", "onnx/config.json"]
    hub.repositories["org/model"] = MODEL | dict.fromkeys(more, "") | {"config.json": '{"auto_map": {}}'}
    files = fetch(tmp_path)
    fetched = {str(path.relative_to(files.folder)) for path in files.folder.rglob("*") if path.is_file()}
    assert fetched == {"config.json", "tokenizer.json", "model.safetensors", "code.py", *more[:2]}


def test_only_the_shards_in_the_index_are_fetched(hub, tmp_path):
    index = json.dumps({"weight_map": {"a": "part-1.safetensors", "b": "part-2.safetensors"}})
    wanted = {
        "config.json": "{}",
        "model.safetensors.index.json": index,
        "part-1.safetensors": "",
        "part-2.safetensors": "",
    }
    hub.repositories["org/model"] = wanted | {"model-00001-of-00003.safetensors": ""}
    assert names(fetch(tmp_path)) == set(wanted)


def test_pickled_weights_are_fetched_if_there_are_no_others(hub, tmp_path):
    hub.repositories["org/model"] = {name: text for name, text in MODEL.items() if name != "model.safetensors"}
    assert "pytorch_model.bin" in names(fetch(tmp_path))


def test_a_folder_needs_weights_only_to_train(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    model, inputs = Model(path="."), Inputs(str(tmp_path), tmp_path)
    assert locate(model, inputs, weights=False).folder == tmp_path
    with pytest.raises(InvalidModel, match="has no weights"):
        locate(model, inputs)


def test_an_adapter_keeps_its_commit(hub, tmp_path):
    adapter = {"name": "org/adapter"}
    assert names(fetch(tmp_path, weights=False, adapter=adapter).adapter) == {"adapter_config.json"}
    first = fetch(tmp_path, adapter=adapter)
    assert names(first.adapter) == {"adapter_config.json", "adapter_model.safetensors"}
    hub.main = NEW
    assert (
        fetch(tmp_path, PinnedCommits(OLD, first.adapter.commit), adapter=adapter).fingerprint() == first.fingerprint()
    )
    assert fetch(tmp_path, PinnedCommits(OLD), adapter=adapter).fingerprint() != first.fingerprint()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"adapter": {"name": "org/typo"}}, "model.adapter.name org/typo .* is not on the Hub"),
        ({"adapter": {"name": "org/model"}}, "model.adapter.name org/model has no adapter_config.json"),
        ({"name": "org/adapter"}, "has a PEFT adapter, .* model.adapter"),
    ],
)
def test_a_wrong_name_is_explained(hub, tmp_path, model, message):
    with pytest.raises(InvalidModel, match=message):
        fetch(tmp_path, **model)


@pytest.mark.parametrize(
    ("model", "missing", "message"),
    [
        ({}, "tokenizer.json", "model.name org/model .* 404 for its file tokenizer.json"),
        ({}, "model.safetensors", "404 for its file model.safetensors"),
        ({}, "/tree/", "404 for the request GET /api/models/org/model/tree/"),
        ({}, "/revision/|^/org/model$", "404 for the request GET /api/models/org/model"),
        ({"adapter": {"name": "org/adapter"}}, "adapter/tree", "adapter.name org/adapter .* request GET .*/tree/"),
        ({"chatTemplateFrom": {"name": "org/model"}}, "/tree/", "chatTemplateFrom.name org/model .* the request"),
    ],
)
def test_a_refused_request_is_named_if_the_model_is_there(hub, tmp_path, model, missing, message):
    hub.missing = missing
    with pytest.raises(InvalidModel, match=message) as refusal:
        fetch(tmp_path, **model)
    assert "not on the Hub" not in str(refusal.value)


@pytest.mark.parametrize(("token", "cause"), [("", "HF_TOKEN is not set"), ("hf_other", "has no access")])
def test_a_gated_model_says_what_is_lacking(hub, tmp_path, monkeypatch, token, cause):
    hub.gated = True
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(InvalidModel, match=f"org/model is gated, and .*{cause}") as refusal:
        fetch(tmp_path)
    assert "hf_other" not in str(refusal.value)


@pytest.mark.slow
def test_a_gated_model_is_fetched_with_the_environments_token_and_endpoint(hub, tmp_path):
    hub.gated = True
    program = (
        "from finetune_worker.models.files import Inputs, Model, locate\n"
        "print(locate(Model(name='org/model'), Inputs('.', None)).commit)"
    )
    environment = {"HF_TOKEN": TOKEN, "HF_ENDPOINT": constants.ENDPOINT, "HF_HOME": str(tmp_path / "home")}
    environment |= {name: value for name, value in os.environ.items() if name == "PYTHONPATH"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True).strip() == OLD
    assert list(tmp_path.glob(f"home/hub/*/snapshots/{OLD}/model.safetensors"))
