"""What `make test` checks on SeaweedFS holds on MinIO and Garage, but for the conditional writes that Garage lacks."""

import shutil

import pytest

from finetune_worker.common.errors import Overtaken
from finetune_worker.storage.fence import Fence
from tests.services.availability import needing
from tests.services.s3_servers import Garage, MinIO
from tests.worker import test_bucket_runs as runs
from tests.worker import test_stores as stores

pytestmark = pytest.mark.matrix

open_bucket, trial, undisturbed = stores.open_bucket, runs.trial, runs.undisturbed


@pytest.fixture(scope="module", params=[MinIO, Garage])
def s3_server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param.__name__)
    server = request.param(folder)
    with needing(request.param.__name__):
        server.start()
    yield server
    server.kill()
    shutil.rmtree(folder)


@pytest.fixture
def store(open_bucket):
    return open_bucket(retry_policy=30)


test_files_are_written_read_listed_and_removed = stores.test_files_are_written_read_listed_and_removed
test_a_large_file_appears_whole_or_not_at_all = stores.test_a_large_file_appears_whole_or_not_at_all
test_parts_are_of_one_size_and_move_together = stores.test_parts_are_of_one_size_and_move_at_the_same_time
test_the_parts_of_a_killed_upload_are_cleared = stores.test_the_parts_of_a_killed_upload_are_cleared
test_an_upload_whose_last_answer_is_lost_is_whole = stores.test_an_upload_whose_last_answer_is_lost_is_whole
test_a_claim_whose_answer_is_lost_is_still_its_own = stores.test_a_claim_whose_answer_is_lost_is_still_its_own
test_a_write_that_has_waited_checks_the_fence_again = stores.test_a_write_that_has_waited_checks_the_fence_again
test_a_bucket_that_is_set_up_wrongly_is_explained = stores.test_a_bucket_that_is_set_up_wrongly_is_explained
test_an_interrupted_run_equals_the_undisturbed_one = (
    runs.test_stopped_killed_and_refused_at_random_it_equals_the_undisturbed_run
)


def test_the_probe_says_whether_the_server_lets_only_one_create_a_file(store, s3_server):
    if isinstance(s3_server, MinIO):
        stores.test_of_many_that_create_a_file_at_once_one_succeeds(store)
    else:
        store.create("claim", b"first")
        store.create("claim", b"second")
        assert store.read("claim") == b"second"
    assert Fence.claim(store, "job", 1).is_enforced() == isinstance(s3_server, MinIO)


def test_a_later_attempt_shuts_an_earlier_one_out(store):
    earlier, later = Fence.claim(store, "job", 1), Fence.claim(store, "job", 2)
    later.check()
    with pytest.raises(Overtaken):
        earlier.check()


def test_a_job_is_warned_only_by_a_server_that_ignores_conditions(trial, s3_server):
    notices = trial.finish(training={"maxSteps": 1}).report.notices
    warnings = [notice.message for notice in notices if notice.reason == "NoConditionalWrites"]
    assert ["ignores If-None-Match" in warning for warning in warnings] == [True] * isinstance(s3_server, Garage)


def test_dropping_a_local_copy_fetches_nothing(store, gateway):
    methods = []
    store.write("file", b"whole")
    gateway.fault = lambda method, path: methods.append(method)
    store.drop_local_copy("file")
    assert methods == ["HEAD"]
    store.drop_local_copy("never there")


@pytest.mark.parametrize("variable", ["AWS_REGION", "AWS_DEFAULT_REGION", None])
def test_the_servers_region_is_taken_from_either_variable_or_found_out(open_bucket, gateway, s3_server, variable):
    """Garage refuses a request that is signed for another region, and a refusal of HEAD does not say why."""
    region, methods = {variable: s3_server.region} if variable else {}, []
    open_bucket(**region).write("file", b"whole")
    assert not open_bucket(**region).exists("never there")
    gateway.fault = lambda method, path: methods.append(method)
    assert open_bucket(**region).size("file") == 5
    assert methods == ["HEAD"] or not variable


def test_clearing_a_folders_uploads_spares_those_of_other_runs(open_bucket, bucket):
    client, key = bucket.server.client, f"{bucket.uri.removeprefix('s3://runs/')}-2/checkpoints/step-1/rank-0"
    client.create_multipart_upload(Bucket="runs", Key=key)
    open_bucket().remove_drafts("")
    assert len(client.list_multipart_uploads(Bucket="runs", Prefix=key)["Uploads"]) == 1
