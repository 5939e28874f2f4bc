"""The recipes of learned optimizers, from the command line."""

import json

import pytest

from tests import samples
from tests.samples import overrides
from tests.test_report import Page

GROUPS = """
include "multi_loss_lstm.gin"
PROBLEM = @Classifier()
Classifier.filters = (2,)
Classifier.kernel = 3
NETWORK = @Groups()
Groups.groups = [@kernels/Group(), @rest/Group()]
kernels/Group.name = "kernels"
kernels/Group.patterns = ["conv_*/kernel"]
kernels/Group.network = @kernels/LSTM()
kernels/LSTM.kernel = (3, 3)
rest/Group.name = "rest"
rest/Group.patterns = ["*"]
rest/Group.network = @Fixed()
"""


@pytest.mark.slow
def test_a_run_is_scored_beside_its_baselines_plotted_and_reported(command, tmp_path):
    sizes = overrides(STEPS=2, WINDOW=2, INNER_STEPS=30, EVAL_EPISODES=2)
    run, report = tmp_path / "run", tmp_path / "report.html"
    status, out, _ = command(
        "train", "quadratic_lstm", *sizes, "-p", "TUNING_EPISODES=2", "--workdir", run
    )
    result = samples.result_of(run)
    assert (status, len(out.splitlines()) < 40, "\nvariant longer: " in out) == (0, True, True)
    for test, steps in (
        (result, 30),
        (result["variants"]["wider"], 30),
        (result["variants"]["longer"], 300),
    ):
        assert list(test["baselines"]) == ["sgd", "momentum", "rmsprop", "adam"]
        curves = [test["by_inner_step"], *test["baselines_by_inner_step"].values()]
        assert {len(curve["loss"]) for curve in curves} == {steps + 1}
        assert [curve["loss"][0] for curve in curves] == [
            pytest.approx(curves[0]["loss"][0], 1e-4)
        ] * 5
    assert "step_size" in samples.logged(run)[0]
    assert json.loads(command("eval", run, "--json")[1]) == result

    assert command("report", run, "--out", report)[0] == 0
    rows = {row[0]: row[1:] for row in reversed(Page(report.read_text("utf-8")).rows)}
    shown = float(rows["wider"][-1].partition(" ±")[0])
    assert shown == pytest.approx(
        result["variants"]["wider"]["baselines"]["adam"]["loss"]["mean"], 0.1
    )
    assert report.read_text("utf-8").count('alt="Chart: longer"') == 1


@pytest.mark.parametrize(
    ("binding", "message"),
    [
        ('kernels/Group.patterns=["conv_1/kernel"]', "'conv_1/kernel', which matches no weight"),
        ('rest/Group.name="kernels"', "2 groups are named 'kernels'"),
        ('rest/Group.patterns=["dense_*", "conv_0"]', "No group covers head/bias, head/kernel"),
        ('rest/Group.patterns=["dense_0", "conv_0", "head"]', "No group covers dense_1/bias"),
        ("Groups.groups=[@rest/Group(), @kernels/Group()]", "'kernels' gets no parameter"),
        ("kernels/LSTM.kernel=(5, 5)", "conv_0/kernel is [3, 3, 1, 2]"),
        ("WINDOW=101", "A window of 101 steps is longer than an episode of 100"),
        ("INNER_STEPS=(50, 40)", "(shortest, longest)"),
        ("Classifier.classes=5", "has labels from 0 to 9"),
        ("IMAGE_SIZE=1", "need [height, width, channels] images of 2 pixels"),
        ("rest/Group.network=@Swarm()", "PARTICLES above 1"),
    ],
)
def test_what_cannot_work_exits_2(binding, message, command, tmp_path):
    (tmp_path / "own.gin").write_text(GROUPS)
    status, _, err = command(
        "train", tmp_path / "own.gin", "-p", binding, "--workdir", tmp_path / "run"
    )
    assert (status, (tmp_path / "run").exists()) == (2, False)
    assert message in err
