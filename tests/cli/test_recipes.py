"""Every shipped recipe, shrunk, and changing the method or the episodes from the command line."""

import argparse
import dataclasses
import json

import jax
import numpy as np
import pytest

from distmeta.cli import startup
from distmeta.config import recipes
from distmeta.config.load import load
from distmeta.runtime.plan import make_plan, one_task
from distmeta.runtime.step import lower_steps
from tests import samples
from tests.samples import overrides
from tests.shrinking import IMAGES, SHORT, shrinking

# Convolutions are slow to compile, so most recipes for images run on an MLP here.
WITH_OWN_MODEL = "omniglot_maml omniglot_protonet mini_imagenet_protonet_resnet12 folder_pretrained"


@pytest.mark.slow
@pytest.mark.parametrize("recipe", recipes.shipped())
def test_each_recipe_runs_and_its_saved_config_repeats_it(recipe, command, tmp_path, request):
    on_mlp = recipe.startswith(IMAGES) and recipe not in WITH_OWN_MODEL.split()
    on_mlp &= "unsupervised" not in recipe
    options = ["models/mlp.gin"] * on_mlp + shrinking(recipe, request, filters=not on_mlp)
    first, second = tmp_path / "first", tmp_path / "second"
    if recipe == "signal_transfer":
        assert (
            command("train", "signal_finetune", *options, "--workdir", tmp_path / "start")[0] == 0
        )
        options += overrides(WARM_START=str(tmp_path / "start"))
    status, out, _ = command("train", recipe, *options, "--workdir", first)
    assert (status, "2 test episodes" in out) == (0, True)
    assert samples.logged(first)[-1]["skipped_steps"] == 0

    assert command("train", first / "config.gin", "--workdir", second)[0] == 0
    assert (second / "config.gin").read_text() == (first / "config.gin").read_text()
    results = [samples.result_of(run) | {"train_seconds": None} for run in (first, second)]
    assert results[0] == results[1]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", recipes.shipped())
def test_each_recipe_lowers_for_tpus_and_gpus(recipe, request):
    parser = argparse.ArgumentParser()
    startup.add_settings(parser)
    options, files = parser.parse_known_args(map(str, shrinking(recipe, request)))
    bindings = options.gin_param + ['WARM_START="unread"'] * (recipe == "signal_transfer")
    experiment, _ = load([*map(recipes.find, [recipe, *files])], bindings, options.data)
    for target, platform in (("tpu", "tpu"), ("gpu", "cuda")):
        plan = make_plan(dataclasses.replace(experiment, target=target), jax.devices()[:2])
        text = lower_steps(plan, platform).as_text()
        assert ("all_reduce" in text, "lapack" in text, "inlineable" in text) == (
            True,
            False,
            False,
        )


def test_an_override_of_a_saved_config_counts_or_is_refused(command, tmp_path):
    assert command("train", "sinusoid_maml", *SHORT, "--workdir", tmp_path / "run")[0] == 0
    again = "train", tmp_path / "run/config.gin", "--workdir", tmp_path / "new", "--dry-run"
    status, out, _ = command(*again, "-p", "MLP.hidden=(8,)")
    assert (status, "# 25 meta-parameters" in out) == (0, True)
    status, _, err = command(*again, "-p", "MODEL/MLP.hidden=(4,)", "-p", "MLP.hidden=(8,)")
    assert (status, "ignored, as MODEL/MLP.hidden is set too" in err) == (2, True)


def test_the_default_omniglot_recipes_face_the_same_test(omniglot_path):
    def first_test_episode(learner):
        sizes = "TRAIN_WAYS=5", "TRAIN_SHOTS=2", "TRAIN_QUERIES=1"
        experiment, _ = load([recipes.find(f"omniglot_{learner}")], sizes, str(omniglot_path))
        assert experiment.eval_episodes == 1000
        return one_task(experiment, "test")

    learners = {path.stem for path in recipes.FOLDER.glob("learners/*.gin")} - {"inner_loop"}
    for learner in learners:
        jax.tree.map(np.testing.assert_array_equal, *map(first_test_episode, (learner, "maml")))
    assert len(learners) == 11


@pytest.mark.slow
@pytest.mark.parametrize("learner", ["anil", "r2d2"])
def test_other_ways_at_evaluation_work_or_are_explained(learner, command, omniglot_path, tmp_path):
    options = "--data", omniglot_path, "--workdir", tmp_path, *SHORT, *overrides(WAYS=2)
    fragments = "models/mlp.gin", f"learners/{learner}.gin"
    assert command("train", "omniglot_maml", *fragments, *options)[0] == 0
    status, out, err = command("eval", tmp_path, "--json", *overrides(WAYS=5, SHOTS=2))
    if learner == "anil":
        assert (status, "protonet, r2d2, proto_maml and finetune take any WAYS" in err) == (2, True)
    else:
        accuracy = json.loads(out)["metrics"]["accuracy"]["mean"]
        assert accuracy * 2 * 5 * 3 == pytest.approx(round(accuracy * 30))
        assert json.loads(out)["metrics"] != samples.result_of(tmp_path)["metrics"]


@pytest.mark.slow
@pytest.mark.parametrize("learner", ["maml", "meta_sgd"])
def test_an_inner_rate_at_evaluation_counts_or_is_refused(learner, command, tmp_path):
    assert command("train", f"sinusoid_{learner}", "--workdir", tmp_path, *SHORT)[0] == 0
    status, out, err = command("eval", tmp_path, "--json", "-p", "INNER_RATE=0")
    if learner == "maml":
        assert len({point["mean"] for point in json.loads(out)["by_inner_step"]["mse"]}) == 1
    else:
        assert (status, "holds the one that was learned" in err) == (2, True)


OWN_PARTS = """
import gin, jax.numpy as jnp

@gin.configurable
def gaussian(outputs, y):
    return (outputs[:, :1] - y) ** 2 * jnp.exp(-outputs[:, 1:]) + outputs[:, 1:]

@gin.configurable
def largest(outputs, y):
    return abs(outputs).max()

@gin.configurable
def forget(weights, apply, loss, x, y):
    return {**weights, "head": {name: 0 * w for name, w in weights["head"].items()}}
"""


@pytest.mark.slow
def test_a_users_loss_metric_and_adaptation_are_bound_in_gin(command, tmp_path):
    (tmp_path / "own_parts.py").write_text(OWN_PARTS)
    lines = "import own_parts", "OUTPUTS = 2", "maml.inner = @forget", "Network.loss = @gaussian"
    (tmp_path / "own.gin").write_text("\n".join([*lines, "Network.metrics = [@largest]"]))
    run = tmp_path / "run"
    assert command("train", "sinusoid_maml", tmp_path / "own.gin", "--workdir", run, *SHORT)[0] == 0
    before, after = samples.result_of(run)["by_inner_step"]["largest"]
    assert before["mean"] > after["mean"] == 0
    assert (run / "adaptation.png").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sinusoid_protonet"], "sinusoid_r2d2"),
        (["sinusoid_maml", "learners/protonet.gin"], "For regression use r2d2, maml"),
        (["sinusoid_r2d2", "-p", "INNER_STEPS=3"], "nothing in the recipe uses it"),
        (["sinusoid_maml", "-p", "optax.adam.learning_rate=0.1"], "OUTER_RATE"),
        (["sinusoid_maml", "-p", "OPTIMIZER=@optax.identity"], "identity"),
        (["sinusoid_maml", "-p", "OPTIMIZER='adam'"], "OPTIMIZER must be a function"),
        (["sinusoid_maml", "-p", "OPTIMIZER/optax.adam.b1=0.0"], "the scope 'OPTIMIZER'"),
        (["sinusoid_maml", "-p", "SCHEDULE=@optax.cosine_decay_schedule"], "adding ()"),
        (["sinusoid_maml", "-p", "INNER_OPTIMIZER=@optax.lbfgs"], "The inner optimizer must"),
        (
            ["sinusoid_maml", "-p", "INNER_OPTIMIZER=@in/optax.adam", "-p", "optax.adam.b2=0.9"],
            "would reach @in/optax.adam too",
        ),
        (["mini_imagenet_maml"], "Pass --data"),
    ],
)
def test_what_cannot_work_exits_2(command, tmp_path, arguments, message):
    status, _, err = command("train", *arguments, "--workdir", tmp_path / "run")
    assert (status, message in err, list(tmp_path.iterdir())) == (2, True, [])
