"""Several hosts, as real processes on loopback."""

import os
import re
import subprocess
import sys

import psutil
import pytest
from etils import epath

from distmeta.runtime.cluster import detect
from distmeta.storage.checkpoints import Checkpoints
from launch.local import TRAIN, host_commands
from tests import faults, samples
from tests.samples import overrides
from tests.toys import assert_close
from tools import fault_drill
from tools.fault_drill import running, wait_for

pytestmark = pytest.mark.slow

SHORT = ["sinusoid_maml", *overrides(STEPS=12, TASKS=5, LOG_EVERY=2, EVAL_EVERY=4, EVAL_EPISODES=7)]


def run_hosts(folder, arguments, hosts=2, second_host=()):
    """The exit statuses and all output."""
    commands = host_commands([f"--workdir={folder / 'run'}", "--cpu-devices=1", *arguments], hosts)
    commands[-1] += second_host
    with running(commands, folder / "log") as processes:
        return [process.wait(240) for process in processes], (folder / "log").read_text()


def everything(workdir):
    """The last state, the scores and the logged losses."""
    losses = [(line["step"], line["loss"]) for line in samples.logged(workdir)]
    return samples.last_state(workdir), samples.result_of(workdir)["by_inner_step"], losses


def test_a_run_moves_between_topologies_and_equals_one_device(tmp_path):
    # A constant rate, so that raising STEPS gives the run that had them from the start.
    options = [*SHORT, "-p", "SCHEDULE=1e-3"]
    subprocess.run([*TRAIN, *options, "--cpu-devices=1", f"--workdir={tmp_path}/one"], check=True)
    for hosts, steps, per_task, devices in (
        (2, 4, 1, 2),
        (1, 6, 1, 1),
        (3, 8, 1, 1),
        (2, 12, 2, 1),
    ):
        changes = [*overrides(STEPS=steps, DEVICES_PER_TASK=per_task), f"--cpu-devices={devices}"]
        statuses, log = run_hosts(tmp_path, [*options, *changes], hosts)
        assert statuses == [0] * hosts, log
    assert "5 tasks as 4 devices x 1 chunks x 2 slots, 3 of them padding" in log
    assert log.count("step 4/4") == 1  # Only one host reports.
    assert_close(everything(tmp_path / "run"), everything(tmp_path / "one"), 1e-4)


def test_hosts_agree_on_an_accelerators_forms_whatever_their_caches_hold(tmp_path):
    options = [*SHORT, *overrides(INNER_STEPS=2), "-p", 'Experiment.target="tpu"']
    results = []
    for name in ("timed", "cached"):
        (folder := tmp_path / name).mkdir()
        arguments = [f"--workdir={folder / 'run'}", "--cpu-devices=1", *options]
        commands = [
            ["env", f"DISTMETA_CACHE={tmp_path / str(host)}", *command]
            for host, command in enumerate(host_commands(arguments, 2))
        ]
        with running(commands, folder / "log") as processes:
            assert [process.wait(240) for process in processes] == [0, 0]
        assert ("ms a step" in (folder / "log").read_text()) == (name == "timed")
        results.append(everything(folder / "run"))
    assert_close(*results, 0)


def test_kills_signals_and_corruption_change_nothing(tmp_path):
    planned = ["kill in mid-save", "flip a bit", "terminate", "kill"]
    waits = fault_drill.drill(planned, hosts=2, steps=3000, seed=0, folder=tmp_path)
    assert list(waits) == planned


def test_a_pes_run_killed_in_mid_episode_resumes_to_the_same_bits(tmp_path):
    settings = {"STEPS": 300, "TASKS": 3, "CHECKPOINT_EVERY": 7, "EVAL_EVERY": 50, "WINDOW": 4}
    settings |= {"Curriculum.lengths": (20, 40), "Curriculum.patience": 9, "EVAL_EPISODES": 2}
    settings |= {"TUNING_EPISODES": None, "learned_optimizer.longer": None}
    parts = "ESTIMATOR=@PES()", "INNER_STEPS=@Curriculum()", "IMITATION=@Imitation()"
    parts += "Quadratic.batch=2", "LSTM.hidden=(3,)", "learned_optimizer.variants={}"
    options = ["quadratic_lstm", *overrides(**settings), *(f"--gin_param={x}" for x in parts)]
    run, log = tmp_path / "run", tmp_path / "log"
    with running(host_commands([f"--workdir={run}", "--cpu-devices=1", *options], 2), log) as hosts:
        wait_for((run / "checkpoints/56").exists, hosts)
        hosts[1].kill()
    state = samples.last_state(run)
    assert (state["step"] < 300, state["carries.train.age"].any()) == (True, True)
    (tmp_path / "unbroken").mkdir()
    for folder in (tmp_path, tmp_path / "unbroken"):
        statuses, output = run_hosts(folder, options)
        assert statuses == [0, 0], output
    assert "Resuming from step" in log.read_text()
    assert_close(samples.last_state(run), samples.last_state(tmp_path / "unbroken/run"), 0)


def test_a_signal_to_one_host_stops_all_in_mid_validation_and_only_loopback_listens(tmp_path):
    arguments = [*SHORT, *overrides(EVAL_EPISODES=10**8), f"--workdir={tmp_path / 'run'}"]
    with running(host_commands(arguments, 2), tmp_path / "log") as hosts:
        wait_for((tmp_path / "run/checkpoints/4").exists, hosts)
        sockets = [c for host in hosts for c in psutil.Process(host.pid).net_connections()]
        hosts[1].terminate()
        assert [host.wait(120) for host in hosts] == [42, 42]
    assert (tmp_path / "log").read_text().count("saved at step 4") == 2
    assert {c.laddr.ip.removeprefix("::ffff:") for c in sockets} == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("difference", "message"),
    [
        ("--gin_param=SHOTS=6", "SHOTS: 5 against 6"),
        ("--gin_param=SHOT=6", "Did you mean SHOTS?"),
        ("--workdir={}/other", "does not see the run directory"),
    ],
)
def test_hosts_that_differ_all_exit_2(tmp_path, difference, message):
    statuses, log = run_hosts(tmp_path, SHORT, second_host=[difference.format(tmp_path)])
    said = log.count(message) - log.count(f"TRAIN_{message}")
    assert (statuses, said, "Traceback" in log) == ([2, 2], 2, False)
    assert not list(tmp_path.rglob("config.gin"))


def test_hosts_prepare_one_cache_safely_and_notice_other_data(tmp_path, monkeypatch, cifar_path):
    monkeypatch.setenv("DISTMETA_CACHE", str(tmp_path / "cache"))
    options = ["cifar_fs_maml", f"--data={cifar_path}", *overrides(FILTERS=2, IMAGE_SIZE=16)]
    other = tmp_path / "other"
    subprocess.run([sys.executable, "-m", "zipfile", "-e", cifar_path / "cifar100.zip", other])
    lists = other / "cifar100/splits/bertinetto"
    (lists / "train.txt").write_text("\n".join(samples.CIFAR_CLASSES[:7]))
    statuses, log = run_hosts(tmp_path, options, hosts=3, second_host=[f"--data={other}"])
    assert (statuses, log.count("Hosts 0 and 2 differ"), "data.digest" in log) == ([2] * 3, 3, True)
    assert len(list(tmp_path.glob("cache/images/*/inputs.npy"))) == 2


@pytest.mark.parametrize(
    ("fault", "message"), [("crash", "a bug in"), ("hang", "Timeout (0:00:12)")]
)
def test_a_crashed_or_stuck_host_ends_the_rest(tmp_path, fault, message):
    options = [*SHORT, *faults.at(0, fault), "-p", "Experiment.stall_seconds=12"]
    statuses, log = run_hosts(tmp_path, options)
    assert not {0, 2, 42} & set(statuses)
    assert message in log


def test_the_watchdog_waits_for_a_long_compile(tmp_path):
    options = [*SHORT, "-p", "import tests.faults", "-p", "Experiment.stall_seconds=5"]
    statuses, log = run_hosts(tmp_path, [*options, "-p", "Network.module=@SlowToTrace()"])
    assert statuses == [0, 0], log


def test_a_host_that_remembers_the_run_directory_as_missing_waits_for_it(tmp_path):
    statuses, log = run_hosts(tmp_path, SHORT, second_host=["-p", "import tests.stale_nfs"])
    assert statuses == [0, 0], log


def test_a_job_that_holds_gpus_does_not_train_on_the_cpu(tmp_path):
    environment = os.environ | {"SLURM_GPUS_ON_NODE": "8", "JAX_PLATFORMS": ""}
    environment |= {"CUDA_VISIBLE_DEVICES": ""}
    command = [*TRAIN, *SHORT, f"--workdir={tmp_path}"]
    finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (finished.returncode, "This job holds GPUs" in finished.stderr) == (2, True)


def test_a_command_for_one_host_of_a_pod_leaves_its_chips_alone():
    program = "from distmeta.cli import startup; startup.start_alone(); import jax; "
    program += "print(jax.config.jax_platforms)"
    environment = os.environ | {"TPU_WORKER_HOSTNAMES": "a,b", "JAX_PLATFORMS": ""}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment) == b"cpu\n"


def test_a_full_disk_keeps_the_earlier_checkpoints(tmp_path):
    command = [*TRAIN, *SHORT, f"--workdir={tmp_path}", "-p", "Experiment.keep_checkpoints=1"]
    command += ["-p", "MLP.hidden=[100, 100]"]  # One array is too large, however files are split.
    full = subprocess.run([*command, *faults.at(6, "fill_disk")], capture_output=True, text=True)
    assert (full.returncode, "Could not save step 8" in full.stderr) == (1, True), full.stderr
    assert Checkpoints(epath.Path(tmp_path)).latest()[0] == 4
    subprocess.run(command, check=True)
    assert not list(tmp_path.glob("checkpoints/*-tmp"))


def test_the_step_compiles_for_256_devices_with_one_all_reduce():
    program = """
import jax, optax, numpy as np, distmeta as dm
from distmeta.runtime.plan import make_plan
from distmeta.runtime.step import lower_steps
jax.config.update("jax_num_cpu_devices", 256)
data = dm.from_arrays(np.zeros((150, 28, 28, 1), "u1"), np.arange(150) % 25)
experiment = dm.Experiment(dm.maml(dm.Conv4(5)), data, optax.adam(1e-3), steps=1, tasks=500)
print(lower_steps(make_plan(experiment)).compile().as_text())
"""
    text = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert ("num_partitions=256" in text, len(re.findall(r" all-reduce\(", text))) == (True, 1)


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"JAX_PLATFORMS": "cpu", "TPU_WORKER_HOSTNAMES": "a,b"}, None),
        ({"JAX_PLATFORMS": "cpu", "SLURM_JOB_ID": "1", "SLURM_NTASKS": "8"}, None),  # No srun.
        ({"SLURM_STEP_NUM_TASKS": "8"}, "slurm"),
        ({"TPU_WORKER_HOSTNAMES": "a"}, None),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, "gketpu"),
    ],
)
def test_clusters_are_recognised_from_the_environment(environment, expected):
    assert detect(environment) == expected
