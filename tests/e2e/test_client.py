"""The client and its commands on real kubelets, as a tenant with only the namespace's `edit` role."""

import json
import os
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from finetune_client import FinetuneError, InvalidInput
from finetune_client.backend import Use
from finetune_client.transfer.uploads import FOLDER as UPLOADS
from tests.e2e.test_cluster_storage import serve_a_bucket
from tests.support.cluster_job import ONE_THREAD, SABOTEUR
from tests.support.command import FINETUNE
from tests.support.jobs import ROOT, manifest
from tests.support.media_inputs import stock_log_probs, stock_model, stock_processor
from tests.support.media_rows import media_chats
from tests.support.models import write_rows
from tests.support.tenant import Tenant
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.real_nodes, pytest.mark.timeout(900)]

PACE = {"on": r"training step \d+", "do": 0.4}
# A tiny random model can learn which letter a ticket begins with, if its output layer trains too.
LABELS = {"a": "billing", "b": "shipping"}
TICKETS = [(f"{letter * 6} {number}", label) for number in range(50) for letter, label in LABELS.items()]
LEARNS = {
    "training": {"maxSteps": 60, "batchSize": 8, "learningRate": 0.01},
    "lora.alsoTrain": ["lm_head"],
    "evaluation.everySteps": 30,
}


def as_options(settings):
    return [f"--set={path}={json.dumps(value)}" for path, value in settings.items()]


@pytest.fixture
def user(cluster_job, tmp_path, tiny_model):
    tenant = Tenant(cluster_job.cluster, cluster_job.namespace, tmp_path / "laptop")
    shutil.copytree(tiny_model(), tenant.folder / "tiny")
    (tenant.folder / "tickets.csv").write_text("".join(f"{a},{b}\n" for a, b in [("ticket", "category"), *TICKETS]))
    return tenant


def local_job(cluster_job, **spec):
    """Its model and its data are on the user's machine."""
    data = {"train": [{"path": "tickets.csv", "columns": {"prompt": "ticket", "completion": "category"}}]}
    least = {"model": {"path": "tiny"}, "data": data, "lora": {}, "storage": {"claimName": cluster_job.claim.name}}
    return manifest(**least | {"training": {"maxSteps": 4, "batchSize": 4}, "workers": {"env": ONE_THREAD}} | spec)


def answer(folder, ticket):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": ticket}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    with torch.no_grad():
        tokens = model.generate(**prompt, max_new_tokens=12, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    return tokenizer.decode(tokens, skip_special_tokens=True)


def wait_until_it_trains(job):
    wait_for(lambda: job.kubectl("get", "ftj", job.name, check=False).returncode == 0, "the job", 180, 0.5)
    wait_for(lambda: job.status.get("runId"), "a step", 240, 0.5)


def test_three_commands_take_a_csv_file_through_an_eviction_to_a_better_model(cluster_job, user):
    job, cluster_job.name = cluster_job, "tickets"
    (user.folder / "job.yaml").write_text(user.finetune("init", "tickets.csv", "--model", "tiny").stdout)
    job.sabotage(PACE)

    options = as_options(LEARNS | {"workers": {"env": ONE_THREAD + SABOTEUR, "nodes": 2}})
    with user.running("submit", "job.yaml", "--follow", *options) as submit:
        wait_until_it_trains(job)
        job.cluster.evict(job.members[0], job.namespace)
        wait_for(lambda: job.status["preemptions"], "the eviction to count", interval=0.5)
        job.sabotage()
        assert submit.wait(400) == 0, submit.printed()
    # The adapter has to load even though the base is no longer where it was uploaded from.
    shutil.rmtree(user.folder / "tiny")
    user.finetune("download", "tickets", "--to", "model")

    before, after = map(float, re.search(r"^exactMatch +(\S+) +(\S+)", submit.printed(), re.MULTILINE).groups())
    assert (before, after) == (0, 1)
    assert all(words in submit.printed() for words in ("Evicted", "token accuracy", "Evaluation after step 30"))
    assert [answer(user.folder / "model", f"{letter * 6} 77") for letter in LABELS] == list(LABELS.values())
    job.kubectl("delete", "pods", "--selector=finetune.dev/job-name")
    assert re.findall(r"Attempt (\d) begins", user.finetune("logs", "tickets").stdout) == ["1", "1", "2", "2"]
    assert user.helpers == []


@pytest.mark.matrix
def test_the_example_notebook_takes_a_csv_file_through_an_eviction_to_a_model(cluster_job, user, monkeypatch):
    import nbclient
    import nbformat

    job, cluster_job.name = cluster_job, "tickets"
    notebook = nbformat.read(ROOT / "examples/tickets.ipynb", as_version=4)
    settings = LEARNS | {"workers.env": ONE_THREAD + SABOTEUR}
    (parameters,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    parameters.source += f"\nMODEL, SETTINGS, TICKET = 'tiny', {settings!r}, 'bbbbbb 77'"
    job.sabotage(PACE)
    monkeypatch.setenv("KUBECONFIG", str(user.kubeconfig))
    monkeypatch.setenv("PATH", f"{FINETUNE.parent}:{os.environ['PATH']}")

    with ThreadPoolExecutor() as threads:
        kernel = threads.submit(nbclient.execute, notebook, cwd=str(user.folder), timeout=400)
        wait_for(lambda: kernel.done() or job.kubectl("get", "ftj", "--output=name").stdout, "the job", 180, 0.5)
        if not kernel.done():
            wait_until_it_trains(job)
            job.cluster.evict(job.members[0], job.namespace)
            wait_for(lambda: job.status["preemptions"], "the eviction to count", interval=0.5)
        job.sabotage()
        outputs = [output for cell in kernel.result().cells for output in cell.get("outputs", ())]

    text = "".join(output.get("text", "") for output in outputs)
    assert re.search(r"^exactMatch +0\.0000 +1\.0000", text, re.MULTILINE), text
    assert any('<progress value="60" max="60">' in output.get("data", {}).get("text/html", "") for output in outputs)
    assert ("Evicted" in text, text.split()[-1]) == (True, "shipping"), text


@pytest.mark.matrix
def test_clips_and_an_audio_encoder_are_uploaded_and_come_back_as_a_whole_model(cluster_job, user, tiny_whisper):
    folder, job = user.folder, cluster_job
    shutil.copytree(tiny_whisper, folder / "whisper")
    chats, (held_out,) = media_chats(folder, "audio", 8, items=(1,)), media_chats(folder, "audio", 1, seed=1)
    (folder / "media/unnamed.wav").write_bytes(b"No row names this.")
    # The training rows lie beside the clips' folder, and the last names its clip by an absolute path.
    starts = [*[".."] * 7, folder]
    for start, chat in zip(starts, chats, strict=True):
        part = chat["messages"][0]["content"][0]
        part["path"] = f"{start}/{part['path']}"
    (folder / "rows").mkdir()
    write_rows(folder / "rows/train.jsonl", chats)
    write_rows(folder / "eval.jsonl", [held_out])
    spec = {
        "model": {"path": "tiny", "audioEncoder": {"path": "whisper"}},
        "data": {"train": [{"path": "rows/train.jsonl"}], "eval": [{"path": "eval.jsonl"}]},
        "training": {"maxSteps": 4, "batchSize": 4, "learningRate": 0.01},
        "evaluation": {"metrics": [{"name": "wordErrorRate"}], "maxNewTokens": 2},
        "workers": {"env": ONE_THREAD, "nodes": 2},
    }
    (folder / "job.yaml").write_text(json.dumps(local_job(job, **spec)))

    submit = user.finetune("submit", "job.yaml", "--follow")
    for name in ("tiny", "whisper"):
        shutil.rmtree(folder / name)
    user.finetune("download", "job", "--to", "model")

    uploaded = job.claim.execute("find", f"/storage/{UPLOADS}", "-name", "*.wav", "-printf", "%f\n").stdout.split()
    assert sorted(uploaded) == [f"{seed}.wav" for seed in sorted(map(str, [*range(8), 1000]))]
    assert "wordErrorRate" in submit.stdout + submit.stderr
    # The two pods share the frozen encoder's outputs, so the second epoch encodes nothing.
    assert [line["encodedItems"] for line in job.metrics] == [4, 4, 0, 0]
    model, processor = stock_model(folder / "model"), stock_processor(folder / "model")
    loss = -stock_log_probs(model, processor, held_out["messages"], folder).mean().item()
    evaluation = job.status["evaluation"]
    assert evaluation["loss"] == pytest.approx(loss, rel=1e-4) != evaluation["baseline"]["loss"]
    assert user.helpers == []


@pytest.mark.matrix
def test_a_killed_or_interrupted_upload_leaves_no_pod_no_job_and_no_file(cluster_job, user):
    with (user.folder / "tiny/model.safetensors").open("ab") as weights:
        weights.truncate(2**31)
    (user.folder / "job.yaml").write_text(json.dumps(local_job(cluster_job)))

    def weights_on_the_claim():
        return cluster_job.claim.execute("sh", "-c", f"find /storage/{UPLOADS} -name '*safetensors*'; true").stdout

    for number, exit_code in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        with user.running("submit", "job.yaml") as submit:
            wait_for(weights_on_the_claim, "the upload to begin", 120)
            submit.send_signal(number)
            assert submit.wait(60) == exit_code, submit.printed()
        assert number == signal.SIGKILL or user.helpers == []
        wait_for(lambda: not user.helpers, "the pod to go", 90, 0.5)
        wait_for(lambda: not weights_on_the_claim(), "the draft to go", 30)
        assert cluster_job.kubectl("get", "ftj", "--output=name").stdout == ""

    # A pod that never gets a node has no process that could notice that the client has gone.
    cluster_job.cluster.apply(claim("unbound", "ReadWriteMany", "no-such-class"), user.namespace)
    with user.running("submit", "job.yaml", "--set", "storage.claimName=unbound") as submit:
        wait_for(lambda: "Waiting for the pod that moves the files" in submit.printed(), "an explanation", 90)
    wait_for(lambda: not user.helpers, "the lease to end", 90, 0.5)


def claim(name, mode, storage_class):
    spec = {"accessModes": [mode], "storageClassName": storage_class, "resources": {"requests": {"storage": "1Gi"}}}
    return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec}


@pytest.mark.matrix
def test_the_pod_fits_a_platform_with_its_own_uids_and_secrets_a_quota_and_a_single_node_claim(
    cluster_job, user, jail, monkeypatch
):
    job, cluster = cluster_job, cluster_job.cluster
    pod = {"imagePullSecrets": [{"name": "registry"}], "securityContext": {"runAsUser": 20002, "runAsGroup": 20002}}
    volume = next(each for each in cluster.get("pv")["items"] if each["status"]["phase"] == "Available")["metadata"]
    cluster.kubectl("patch", "pv", volume["name"], "--patch", json.dumps({"spec": {"accessModes": ["ReadWriteOnce"]}}))
    cluster.apply(claim("single", "ReadWriteOnce", cluster.storage_class), job.namespace)
    job.kubectl("delete", "pod", f"{job.claim.name}-files")
    job.kubectl("create", "quota", "small", "--hard=pods=2,requests.cpu=1,limits.cpu=2,limits.memory=4Gi")
    job.kubectl("wait", "quota/small", "--for=jsonpath={.status.hard}")
    cluster.install_operator(
        "--set=platformAssignsUids=true", f"--set-json=worker.defaults.podTemplate.spec={json.dumps(pod)}"
    )
    try:
        client = user.client(monkeypatch)
        workers = {"env": ONE_THREAD, "resources": {"limits": {"cpu": "500m", "memory": "2Gi"}}}
        spec = {"storage": {"claimName": "single"}, "workers": workers, "training": {"maxSteps": 10**6, "batchSize": 2}}
        first = client.submit(local_job(job, checkpoint={"everySeconds": 2}, **spec))
        wait_until_it_trains(job)
        (worker,) = job.pods

        cluster.kubectl("cordon", worker["spec"]["nodeName"])
        with first.run_folder(Use.UPLOAD) as folder:
            assert "run.json" in folder.names_in("")
            (helper,) = cluster.get("pods", namespace=job.namespace, selector="batch.kubernetes.io/job-name")["items"]
        for field in ("nodeName", "imagePullSecrets", "securityContext"):
            assert helper["spec"][field] == worker["spec"][field]

        # With the quota full, the upload goes through the running worker.
        job.kubectl("patch", "quota/small", "--patch", json.dumps({"spec": {"hard": {"pods": "1"}}}))
        job.kubectl("wait", "quota/small", "--for=jsonpath={.status.hard.pods}=1")
        shutil.copy(user.folder / "tickets.csv", user.folder / "more.csv")
        second = client.submit(
            local_job(job, suspend=True, **spec), name="second", set={"data.train.0.path": "more.csv"}
        )
        stored = f"/storage/{second.manifest['spec']['data']['train'][0]['path']}"
        assert job.kubectl("exec", worker["metadata"]["name"], "--", "stat", "-c", "%u", stored).stdout == "20002\n"
        assert first.metrics()[0]["step"] == 1
        saved = wait_for(lambda: first.status.checkpoint, "a checkpoint")
        with pytest.raises(FinetuneError, match=r"not admitted \(.*exceeded quota.*\): free some of the quota"):
            first.download("model", step=saved.step)
    finally:
        cluster.install_operator("--reset-values")


@pytest.mark.matrix
def test_following_outlasts_the_api_server_and_a_finished_job_is_exported_and_continued(
    cluster_job, user, jail, monkeypatch
):
    job, client = cluster_job, user.client(monkeypatch)
    with pytest.raises(
        InvalidInput, match=f"chat.jsonl: there is no such file or folder, in .* or on the claim {job.claim.name}"
    ):
        client.submit(manifest(data={"train": [{"path": "chat.jsonl"}]}, storage={"claimName": job.claim.name}))
    job.sabotage(PACE)
    # The model and the data are only on the claim.
    spec = {"storage": {"claimName": job.claim.name}, "workers": {"env": ONE_THREAD + SABOTEUR}, "lora": {}}
    training = {"maxSteps": 300, "batchSize": 2, "schedule": "constant"}
    first = client.submit(manifest(training=training, data={"evalFraction": 0.1}, **spec))
    assert first.manifest["spec"]["model"]["path"] == "base"

    with user.running("status", "job", "--follow") as detached:
        wait_for(lambda: "AttemptStarted" in detached.printed(), "an event", 240)
        detached.send_signal(signal.SIGINT)
        assert (detached.wait(60), "finetune status job --follow" in detached.printed()) == (130, True)
    with user.running("status", "job", "--follow") as status, user.running("logs", "job", "-f") as logs:
        wait_for(lambda: "Attempt 1 begins" in logs.printed() and "step" in status.printed(), "both to follow", 240)
        with jail.api_server_down():
            wait_for(lambda: "The connection is lost" in status.printed(), "the loss to show")
        wait_for(lambda: "Connected again" in status.printed(), "the connection")
        job.cluster.evict(job.members[0], job.namespace)
        wait_for(lambda: "Attempt 2 begins" in logs.printed(), "the next attempt's log", 240)
        job.sabotage()
        assert (status.wait(400), logs.wait(120)) == (0, 0), status.printed() + logs.printed()
    assert logs.printed() == user.finetune("logs", "job").stdout

    merged = first.download("merged", best=True, merge=True)
    assert type(AutoModelForCausalLM.from_pretrained(merged)).__name__ == "LlamaForCausalLM"
    assert "no steps left" in user.finetune("continue", "job", exit_code=2).stderr
    user.finetune("continue", "job", "--name", "more", "--set", "training.maxSteps=303", "--follow")
    assert [line["step"] for line in client.get("more").metrics()] == [301, 302, 303]
    assert user.helpers == []


@pytest.mark.matrix
def test_a_bucket_whose_credentials_only_the_cluster_has_is_reached_through_a_pod(cluster_job, user, monkeypatch):
    job, (variables, _) = cluster_job, serve_a_bucket(cluster_job)
    job.kubectl("create", "secret", "generic", "keys", *map("--from-literal={name}={value}".format_map, variables))
    workers = {"env": ONE_THREAD, "envFrom": [{"secretRef": {"name": "keys"}}]}
    storage = {"claimName": None, "uri": "s3://runs/team"}

    submitted = user.client(monkeypatch).submit(local_job(job, storage=storage, workers=workers))

    assert submitted.wait(400).output.model == f"s3://runs/team/{job.namespace}/job/model"
    config = json.loads((submitted.download("model") / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(user.folder / "tiny")
