"""What the Dockerfiles put into the images."""

from pathlib import PurePosixPath

import pytest
from packaging.utils import canonicalize_name

from tests.images import building, supplies
from tests.images.archive import distributions, paths_in
from tests.support.cluster.errors import ClusterUnavailableError
from tests.support.jobs import ROOT

pytestmark = [pytest.mark.images, pytest.mark.timeout(3600)]


@pytest.fixture(scope="module")
def paths(built_images):
    return {name: paths_in(built_images / f"{name}.tar") for name in ("operator", "worker")}


def test_only_the_workers_image_holds_torch_and_the_engines(paths):
    heavy = {"torch", "transformers", "deepspeed", "megatron_core", "megatron_fsdp", "fla_core"}
    assert heavy <= distributions(paths["worker"]).keys()
    assert {"finetune_operator", "kopf"} <= distributions(paths["operator"]).keys()
    assert not heavy & distributions(paths["operator"]).keys()
    assert not [path for path in paths["operator"] if "torch" in path.parts]


def test_every_package_is_at_the_version_that_the_tests_run_with(paths):
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = {canonicalize_name(line.split("==")[0]): line.split("==")[1] for line in lines if "==" in line}
    installed = {canonicalize_name(name): version for name, version in distributions(paths["worker"]).items()}
    unpinned = {name for name, version in installed.items() if pins.get(name) != version.partition("+")[0]}
    assert unpinned <= {"finetune-operator", "pip", "setuptools"}


def test_torchvision_is_there_only_beside_a_torch_for_gpus(paths):
    installed = distributions(paths["worker"])
    assert ("torchvision" in installed) == (not installed["torch"].endswith("+cpu"))


def test_the_wheels_and_pips_settings_stay_out_of_the_layers(paths):
    assert not [path for path in paths["worker"] if path.is_relative_to("/wheels")]
    assert PurePosixPath("/etc/pip.conf") not in paths["worker"]


def test_the_workers_image_holds_the_libraries_that_nccl_loads_for_infiniband(paths):
    assert {"libibverbs.so.1", "libmlx5.so.1", "mlx5.driver"} <= {path.name for path in paths["worker"]}


def test_a_cpu_build_of_torch_is_refused_unless_it_is_asked_for(tmp_path):
    if not list(supplies.wheels().glob("torch-*+cpu-*.whl")):
        pytest.skip("pip finds no CPU build of torch here")
    with pytest.raises(ClusterUnavailableError, match=r"\+cpu is a build for the CPU only.*ALLOW_CPU_TORCH=1"):
        building.build("worker-image", tmp_path / "worker.tar", "wheels")


def test_a_private_index_gives_the_same_packages(paths, tmp_path):
    image = building.build("operator-image", tmp_path / "operator.tar", "index")
    from_index = paths_in(image)
    image.unlink()
    assert distributions(from_index) == distributions(paths["operator"])
