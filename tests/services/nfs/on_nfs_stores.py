"""The store and the fence, between two mounts of one export. These tests run inside the guest."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import cycle
from pathlib import Path

import pytest

from finetune_worker.common.errors import Overtaken, StorageUnavailable, Superseded
from finetune_worker.storage.fence import Fence
from finetune_worker.storage.folder_store import FolderStore
from tests.support.cluster.pods import POD_USER
from tests.worker import test_stores as stores


@pytest.fixture
def here(export):
    return FolderStore(export.here / "run")


@pytest.fixture
def there(export):
    return FolderStore(export.there / "run")


def test_the_mounts_are_two_clients_of_nfs_4_2_whose_caches_go_stale(export):
    """Otherwise the other tests would pass without the store's doing anything about those caches."""
    mounts = Path("/proc/mounts").read_text().splitlines()
    assert "vers=4.2" in next(line for line in mounts if f" {export.there} nfs4 " in line)
    assert len(list(Path("/proc/fs/nfsd/clients").iterdir())) == 2
    (export.here / "old").touch()
    assert ((export.there / "old").exists(), (export.there / "new").exists()) == (True, False)
    (export.here / "old").rename(export.here / "new")
    assert ((export.there / "old").exists(), (export.there / "new").exists()) == (True, False)


def test_files_are_written_read_listed_and_removed(here):
    stores.test_files_are_written_read_listed_and_removed(here)


def test_a_file_appears_on_the_other_node_whole_and_at_once(here, there):
    block, name = os.urandom(2**21), "checkpoints/step-1/rank-0"
    assert (there.exists(name), there.names_in("checkpoints")) == (False, [])
    with here.writing(name) as file:
        file.write(block)
        assert not there.exists(name)
    assert (there.names_in("checkpoints/step-1"), there.read(name)) == (["rank-0"], block)


def test_the_other_node_sees_at_once_that_a_file_is_replaced_extended_or_removed(here, there):
    for content in (b"first", b"the second"):
        here.write("file", content)
        assert (there.size("file"), there.read("file")) == (len(content), content)
    here.extend("file", b"the second, longer", held=10)
    assert there.read("file") == b"the second, longer"
    there.extend("file", b"the second, longer yet", held=18)
    assert here.read("file") == b"the second, longer yet"
    assert there.names_in("") == ["file"]
    here.write("another", b"")
    assert there.names_in("") == ["another", "file"]
    assert there.exists("file")
    here.remove("file")
    assert (there.exists("file"), there.names_in("")) == (False, ["another"])


def test_a_folder_that_the_other_node_has_removed_can_be_written_again(here, there):
    for content in (b"first", b"second"):
        here.write("model/deep/weights", content)
        assert there.read("model/deep/weights") == content
        there.remove("model")
    here.remove("model")
    assert here.names_in("") == []


def test_a_folder_can_be_removed_and_filled_again_while_one_of_its_files_is_open(here, export):
    here.write("model/weights", b"old")
    with (export.here / "run/model/weights").open("rb") as reader:
        for _ in range(2):
            here.remove("model")
            assert here.names_in("model") == []
        here.write("model/weights", b"new")
        assert (here.names_in("model"), reader.read()) == (["weights"], b"old")


def test_of_attempts_that_claim_at_once_from_two_nodes_each_gets_a_number_of_its_own(here, there):
    with ThreadPoolExecutor(8) as pool:
        claims = [pool.submit(Fence.claim, store, f"job-{n}", 1) for n, store in zip(range(8), cycle((here, there)))]
    assert sorted(claim.result().writer for claim in claims) == list(range(1, 9))
    assert all(claim.result().is_enforced() for claim in claims)


@pytest.mark.parametrize(("job", "error"), [("job", Overtaken), ("another job", Superseded)])
def test_a_claim_on_one_node_shuts_out_the_writer_on_the_other_at_once(here, there, job, error):
    earlier = Fence.claim(here, "job", 1)
    earlier.check()
    later = Fence.claim(there, job, 2)
    with pytest.raises(error):
        earlier.check()
    later.check()


def _become(uid):
    os.setgroups([])
    os.setgid(uid)
    os.setuid(uid)


def _refusal(folder):
    try:
        Fence.claim(FolderStore(folder), "job", 1)
    except StorageUnavailable as error:
        return str(error)
    return None


def refusal(folder, uid):
    """What a worker with this uid is told when it claims a run folder, or None if it succeeds."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), partial(_become, uid)) as worker:
        return worker.submit(_refusal, folder).result()


@pytest.mark.parametrize("mode", [0o755, 0o700], ids=oct)
def test_a_foreign_export_names_the_uid_and_a_cure_that_works(make_export, mode):
    export = make_export("root_squash")
    export.on_server.chmod(mode)
    message = refusal(export.here / "run", POD_USER)
    assert "Permission denied. The workers run as uid 10001 and gid 10001" in message
    assert f"{export.here} belongs to 0:0" in message
    assert "`chown -R 10001:10001`" in message
    os.chown(export.on_server, POD_USER, POD_USER)
    assert refusal(export.there / "run", POD_USER) is None


@pytest.mark.parametrize(("squash", "uid"), [("root_squash", 0), ("all_squash", POD_USER)])
def test_an_export_that_squashes_the_folders_owner_is_named_and_not_answered_with_chown(make_export, squash, uid):
    export = make_export(squash)
    os.chown(export.on_server, uid, uid)
    message = refusal(export.here / "run", uid)
    assert f"Permission denied. The workers run as uid {uid} " in message
    assert squash in message
    assert f"chown -R {uid}:" not in message
    os.chown(export.on_server, 65534, 65534)
    assert refusal(export.there / "run", uid) is None


def test_the_workers_own_folder_that_is_closed_to_them_is_answered_with_chmod(make_export):
    export = make_export("root_squash")
    os.chown(export.on_server, POD_USER, POD_USER)
    export.on_server.chmod(0o555)
    assert "with the mode 555. Run `chmod -R u+rwX` on it." in refusal(export.here / "run", POD_USER)
