import importlib.util
import json
import subprocess
import sys

import pytest

from tests.samples import overrides
from tools.benchmark import ours
from tools.benchmark.workloads import WORKLOADS

HAS_COMPILER = bool(importlib.util.find_spec("jax_cuda12_plugin"))


def planned(*arguments):
    """In a new process, which can have as many devices as it likes."""
    command = [sys.executable, "-m", "distmeta", "plan", *map(str, arguments), "--json"]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.stdout, finished.stderr
    return finished.returncode, json.loads(finished.stdout), finished.stderr


def test_arithmetic_and_idle_chips_are_as_counted_by_hand():
    settings = overrides(TASKS=96, SHOTS=7, QUERIES=9, INNER_STEPS=3)
    status, plan, _ = planned("sinusoid_maml", "--target", "v5e-64", *settings)
    assert (status, plan["fits"], plan["capacity_bytes"]) == (0, True, 16 * 2**30)
    assert (plan["idle_share"], plan["collectives"], "launches" in plan) == (0.25, 1, False)
    assert plan["compiled"] == bool(importlib.util.find_spec("libtpu"))
    # A gradient takes three products and its derivative six, but fewer in the first layer.
    later, first = 40 * 40 + 40, 40
    a_task = 2 * (7 * 3 * (9 * later + 4 * first) + 9 * (3 * later + 2 * first))
    assert plan["flops"] == pytest.approx(2 * a_task, rel=0.1)
    assert ["TASKS=128" in plan["advice"][0], "slower" in plan["advice"][1]] == [True, True]


@pytest.mark.slow
def test_a_job_that_does_not_fit_exits_2():
    job = "sinusoid_maml", "-p", f"MLP.hidden={[10000] * 11}", "--target"
    status, plan, err = planned(*job, "v5e-16")
    assert (status, plan["fits"], "Raise DEVICES_PER_TASK" in err) == (2, False, True)
    assert plan["memory_bytes"] > 3 * 4 * 10**9  # The weights, and Adam's two moments.
    assert planned(*job, "b200")[0] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--target", "h200"], "no target 'h200'"),
        (["--target", "v5e"], "such as v5e-64"),
        (["--target", "v4-16", "--devices", "16"], "has 8 devices"),
        (["--devices", "100000"], "2,048 devices at most"),
    ],
)
def test_a_target_that_makes_no_sense_is_refused(options, message, command, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    status, _, err = command("plan", "sinusoid_maml", *options)
    assert (status, message in err) == (2, True), err


@pytest.mark.slow
@pytest.mark.parametrize("label", "BCD" if HAS_COMPILER else "B")
def test_maml_on_an_h100_has_few_launches_and_no_grouped_convolution(label, tmp_path):
    arguments = ours.train_arguments(WORKLOADS[label], 1, tmp_path)[:-2]
    _, plan, _ = planned(*arguments, "--target", "h100")
    assert (plan["compiled"], plan["grouped_convolutions"]) == (HAS_COMPILER, 0)
    assert plan["steps_per_dispatch"] >= 50
    assert label == "D" or 0 < plan["launches"] <= 900


@pytest.mark.slow
def test_native_convolutions_are_counted_as_grouped(omniglot_path):
    pins = "-p", 'Forms.convolution="native"', *overrides(FILTERS=2)
    _, plan, _ = planned("omniglot_maml", "--data", omniglot_path, "--target", "a100", *pins)
    assert plan["grouped_convolutions"] > 8
