"""`finetune doctor` on the CPU: on a sound machine, with planted faults, and when it is stopped."""

import os
import re
import signal

import pytest

from finetune_worker.doctor.results import ENGINES
from tests.doctor import faults
from tests.support.cases import in_matrix
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

ONLY_DDP = ("--engine", "ddp", "--no-speed")
DDP_AND_FSDP = ("--engine", "fsdp", *ONLY_DDP)


def test_a_sound_machine_passes_and_only_json_is_printed_and_nothing_is_left(doctor):
    planted = [faults.deepspeed_is_not_installed, faults.a_library_prints]
    assert doctor.run("--engine", "ddp", "--engine", "deepspeed", "--no-compiled", faults=planted) == 0, doctor.stdout

    checks = doctor.checks
    assert {"libraries", "devices", "ddp parity, fp32", "ddp resume"} <= set(doctor.with_status("passed"))
    assert {"deepspeed parity, fp32", "deepspeed resume"} <= set(doctor.with_status("skipped"))
    assert "not installed" in checks["deepspeed resume"]["summary"]
    assert checks["all-reduce"]["figures"]["ranks"] == 2
    assert checks["all-reduce"]["figures"]["busBytesPerSecond"] > 0
    for kind in ("all weights", "LoRA"):
        ours, memory, plain = (checks[f"{name}, {kind}"]["figures"] for name in ("speed", "memory", "plain loop"))
        assert plain["workerSpeedRatio"] == pytest.approx(ours["tokensPerSecond"] / plain["tokensPerSecond"])
        assert "flopsUtilisation" not in ours, "a CPU has no known peak"
        assert 0.5 < memory["peakMemoryBytes"] / memory["estimateBytes"] < 2
    assert not doctor.leftovers


@pytest.mark.matrix
@pytest.mark.timeout(2400)
def test_the_speed_is_measured_compiled_too(doctor):
    assert doctor.run("--engine", "ddp") == 0, doctor.stdout
    for kind in ("all weights", "LoRA"):
        assert doctor.checks[f"compiled, {kind}"]["status"] == "passed", doctor.stdout
        eager, compiled = (doctor.checks[f"{name}, {kind}"]["figures"] for name in ("speed", "compiled"))
        assert compiled["compiledSpeedRatio"] == pytest.approx(compiled["tokensPerSecond"] / eager["tokensPerSecond"])
    assert not doctor.leftovers


@pytest.mark.matrix
def test_a_machine_without_a_compiler_passes_with_a_warning(doctor):
    assert doctor.run("--engine", "ddp", environment=os.environ | {"CXX": "/no/such/compiler"}) == 0, doctor.stdout
    assert {"compiled, all weights", "compiled, LoRA"} <= set(doctor.with_status("warning"))
    assert "No working C++ compiler" in doctor.checks["compiled, LoRA"]["summary"]


@pytest.mark.matrix
def test_a_wrong_update_and_a_wrong_resume_fail_their_checks_in_the_table(doctor):
    doctor.start(*DDP_AND_FSDP, faults=[faults.ddp_updates_too_little, faults.fsdp_forgets_its_step_count])

    assert doctor.process.wait() == 1
    assert re.search(r"ddp parity, fp32 +failed +The loss of step 2 is", doctor.stdout)
    assert re.search(r"fsdp parity, fp32 +passed", doctor.stdout)
    assert re.search(r"fsdp resume +failed +The loss of step 5 is", doctor.stdout)
    assert "Failed: ddp parity, fp32; fsdp resume." in doctor.stdout


@pytest.mark.parametrize(
    ("number", "fault", "check"),
    [
        in_matrix(signal.SIGINT, faults.all_reduce_hangs, "all-reduce", id="ctrl-c"),
        in_matrix(signal.SIGINT, faults.ddp_hangs, "ddp parity, fp32", id="ctrl-c-while-training"),
        in_matrix(signal.SIGTERM, faults.ddp_hangs, "ddp parity, fp32", id="terminated"),
    ],
)
def test_a_stopped_doctor_reports_what_it_has_and_leaves_nothing(doctor, number, fault, check):
    doctor.start("-o", "json", faults=[fault]).wait_for_the_hang()
    has_torch = {each.name(): any("libtorch" in part.path for part in each.memory_maps()) for each in doctor.processes}
    assert (has_torch["doctor"], has_torch["rank-factory"]) == (False, True)

    os.killpg(doctor.process.pid, number)

    assert doctor.process.wait() == 128 + number
    assert not doctor.leftovers
    assert doctor.with_status("failed") == [check]
    assert doctor.checks["libraries"]["status"] == "passed"


@pytest.mark.matrix
def test_the_processes_die_with_a_doctor_that_is_killed(doctor):
    doctor.start(faults=[faults.ddp_hangs]).wait_for_the_hang()
    assert "rank-1" in {process.name() for process in doctor.processes}
    doctor.process.kill()
    wait_for(lambda: not doctor.processes, "the doctor's processes to end")


@pytest.mark.matrix
def test_the_doctor_fails_if_the_process_that_runs_its_checks_dies(doctor):
    doctor.start("-o", "json", faults=[faults.ddp_hangs]).wait_for_the_hang()
    next(process for process in doctor.processes if process.name() == "doctor").kill()

    assert doctor.process.wait() == 1
    assert "died" in doctor.checks["ddp parity, fp32"]["summary"]
    assert not doctor.leftovers


@pytest.mark.matrix
def test_every_engine_passes_and_a_low_estimate_is_a_warning(doctor):
    assert doctor.run("--no-compiled", faults=[faults.the_estimate_is_too_low]) == 0, doctor.stdout
    expected = {f"{engine} {check}" for engine in ENGINES for check in ("parity, fp32", "resume")}
    assert expected <= set(doctor.with_status("passed"))
    assert {"memory, all weights", "memory, LoRA"} <= set(doctor.with_status("warning"))
    assert not doctor.leftovers


@pytest.mark.matrix
def test_a_crash_fails_only_its_own_check(doctor):
    assert doctor.run(*DDP_AND_FSDP, faults=[faults.all_reduce_dies, faults.ddp_dies]) == 1
    assert doctor.with_status("failed") == ["all-reduce", "ddp parity, fp32"]
    assert all("was killed by SIGKILL" in doctor.checks[name]["summary"] for name in doctor.with_status("failed"))
    assert doctor.checks["fsdp resume"]["status"] == "passed"


@pytest.mark.matrix
def test_a_hang_fails_only_its_own_check_and_a_hung_rank_shows_its_stack(doctor):
    assert doctor.run(*DDP_AND_FSDP, "--time-limit", "400", faults=[faults.all_reduce_hangs, faults.ddp_hangs]) == 1
    checks = doctor.checks
    assert doctor.with_status("failed") == ["all-reduce", "ddp parity, fp32"]
    assert "did not end within 100 s" in checks["all-reduce"]["summary"]
    assert "while training step 1" in checks["ddp parity, fp32"]["summary"]
    assert "in _hang" in checks["ddp parity, fp32"]["log"]
    assert checks["fsdp resume"]["status"] == "passed"
    assert not doctor.leftovers


@pytest.mark.matrix
def test_a_wrong_sum_fails_the_all_reduce(doctor):
    assert doctor.run(*ONLY_DDP, faults=[faults.all_reduce_does_not_add]) == 1
    assert doctor.with_status("failed") == ["all-reduce"]
    assert "wrong sum" in doctor.checks["all-reduce"]["summary"]


@pytest.mark.matrix
def test_a_torch_that_cannot_be_imported_fails_the_libraries(doctor):
    assert doctor.run(faults=[faults.torch_cannot_be_imported]) == 1
    assert doctor.with_status("failed") == ["libraries"]
    assert "torch._C" in doctor.checks["libraries"]["summary"]


@pytest.mark.matrix
def test_a_driver_that_torch_cannot_use_fails_and_the_cpu_is_checked_instead(doctor):
    # No machine has a GPU with this index. The tests' usual empty list would count as hiding the GPUs on purpose.
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "99"}
    assert doctor.run(*ONLY_DDP, faults=[faults.a_driver_is_installed], environment=environment) == 1
    assert doctor.with_status("failed") == ["driver"]
    assert "torch cannot use this machine's GPU or driver" in doctor.checks["driver"]["summary"]
    assert doctor.checks["ddp resume"]["status"] == "passed"
