"""The docs' programs, recipes and tables, against the code."""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path

import gin
import jax
import numpy as np
import pytest
from flax import linen as nn

import distmeta
from distmeta.config import bindings, recipes
from distmeta.config.load import load
from tests import samples, toys
from tools import reproduce

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.slow
def test_the_python_examples_run_and_learn(tmp_path):
    program = [*blocks("README.md", "python"), *blocks("docs/python.md", "python"), "print(slope)"]
    output = subprocess.check_output(
        [sys.executable, "-c", "\n".join(program)], cwd=tmp_path, text=True
    )
    accuracy, labels, top_two, *_, slope = output.splitlines()
    assert ast.literal_eval(top_two)["mean"] > 0.9
    assert ast.literal_eval(accuracy)["mean"] > 0.85
    assert labels == "[0 1 2 3 4]"
    assert float(slope) == pytest.approx(0.5, abs=0.05)


def printed(page, folder):
    program = "\n".join(blocks(f"docs/{page}.md", "python"))
    lines = subprocess.check_output([sys.executable, "-c", program], cwd=folder, text=True)
    return list(map(ast.literal_eval, lines.splitlines()))


@pytest.mark.slow
def test_the_tutorial_shards_learns_and_calibrates(tmp_path):
    errors, answer = printed("tutorial", tmp_path)
    assert errors[-1] < errors[0] / 10
    assert answer == pytest.approx(0.74, abs=0.1)
    attempt = json.loads((tmp_path / "runs/sensors/attempts.jsonl").read_text())
    assert attempt["topology"]["mesh"]["tasks"] == 4
    assert (tmp_path / "runs/sensors/adaptation.png").exists()


@pytest.mark.slow
def test_the_examples_of_sequences_and_of_the_inner_loop_run(tmp_path):
    assert printed("episodes", tmp_path)[0] > 0.8
    assert printed("unroll", tmp_path)[0] < 0


def test_the_three_kinds_of_model_adapt():
    exec(*blocks("docs/models.md", "python"), names := {})
    x, y = np.eye(5, 16, dtype="f"), np.arange(5)
    for learner in names["learners"]:
        meta = learner.init(jax.random.key(0), task := distmeta.Episode(x, y, x, y))
        before, after = jax.jit(learner.evaluate)(meta, task, jax.random.key(0))["loss"]
        assert after < before


def test_the_example_of_a_baseline_is_scored(tmp_path):
    exec(blocks("docs/python.md", "py")[1], names := {"jnp": jax.numpy})
    task = distmeta.Episode(*np.full((4, 1, 2, 1), 3, "f"))
    data = distmeta.Source(
        name="threes",
        sample=lambda at: jax.tree.map(lambda x: x.repeat(len(at.indices), 0), task),
        baselines=names["baselines"],
    )
    experiment = toys.experiment(learner=distmeta.maml(nn.Dense(1)), data=data, steps=1)
    assert (
        distmeta.meta_train(experiment, tmp_path).result["baselines"]["zero"]["loss"]["mean"] == 9
    )


@pytest.mark.slow
def test_the_example_of_an_in_context_learner_runs(tmp_path):
    assert np.isfinite(printed("methods", tmp_path)).all()


@pytest.mark.slow
def test_mypy_knows_the_public_names():
    program = "import distmeta\nreveal_type(distmeta.sinusoid())\ndistmeta.InnerLoop(steps='2')"
    found = subprocess.run(
        [sys.executable, "-m", "mypy", "-c", program, "--config-file=", "--ignore-missing-imports"],
        cwd=ROOT,
        capture_output=True,
        text=True,
    ).stdout
    assert "distmeta.core.source.Source" in found
    assert 'Argument "steps" to "InnerLoop" has incompatible type "str"' in found


@pytest.mark.slow
def test_a_users_learner_works_from_python_and_from_gin(command, tmp_path, omniglot_path):
    (tmp_path / "matching.py").write_text(blocks("docs/python.md", "py")[0])
    (tmp_path / "matching.gin").write_text(*blocks("docs/python.md", "gin"))
    files = "omniglot_protonet", "models/mlp.gin", tmp_path / "matching.gin"
    sizes = samples.overrides(STEPS=20, TRAIN_WAYS=5, EVAL_EPISODES=20)
    assert (
        command("train", *files, *sizes, "--data", omniglot_path, "--workdir", tmp_path / "r")[0]
        == 0
    )
    status, out, _ = command("eval", tmp_path / "r", "--json", "-p", "WAYS=3")
    assert (status, json.loads(out)["metrics"]["accuracy"]["mean"] > 0.8) == (0, True)

    learner = sys.modules["matching"].matching(nn.Dense(2), sharpness=1.0)
    meta = distmeta.Meta({"model": {"kernel": np.eye(2), "bias": np.zeros(2)}})
    adapted = learner.adapt(meta, np.array([[2.0, 0], [0, 3], [-1, 0]]), [0, 1, 1])
    logits = learner.predict(adapted, np.array([[5.0, 0]]))
    np.testing.assert_allclose(np.exp(logits), [[np.e, 1 + 1 / np.e]], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe", [*blocks("docs/recipes.md", "gin"), *blocks("docs/optimizers.md", "gin")], ids=len
)
def test_the_example_recipes_run(command, tmp_path, recipe):
    (tmp_path / "mine.gin").write_text(recipe)
    options = "--workdir", tmp_path / "run", *samples.overrides(STEPS=4, TASKS=3, EVAL_EPISODES=4)
    assert command("train", tmp_path / "mine.gin", *options)[0] == 0


@pytest.mark.parametrize(
    ("column", "recipe"), [(3, "sinusoid_maml"), (4, "omniglot_maml"), (5, "cifar_fs_maml")]
)
def test_the_table_of_macros_is_current(column, recipe, monkeypatch):
    lines = (ROOT / "docs/recipes.md").read_text().splitlines()
    rows = [line.split("|") for line in lines if re.match(r"\| `[A-Z_]+` \|", line)]
    listed = {
        row[1].strip(" `"): ast.literal_eval(row[column].strip())
        for row in rows
        if row[column].strip()
    }
    monkeypatch.setattr("distmeta.config.load._experiment", lambda: None)  # Read no data.
    load([recipes.find(recipe)])
    assert listed == {name: bindings.expand(gin.query_parameter(f"%{name}")) for name in listed}


@pytest.mark.slow
def test_the_python_example_of_an_export_runs(command, tmp_path, folder_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sizes = samples.overrides(STEPS=1, TASKS=1, EVAL_EPISODES=1, SHOTS=1)
    options = "models/mlp.gin", "--data", folder_path, "--workdir", "run", *sizes
    assert command("train", "folder_protonet", *options)[0] == 0
    assert command("export", "run", "model")[0] == 0
    for name, number in (("known", 0), ("unknown", 1)):
        samples.write_folder(tmp_path / name, [20, 21], [number])
    exec(*blocks("docs/own-data.md", "python"), names := {})
    assert names["answers"]["label"].to_list() == ["kind 20", "kind 21"]


@pytest.mark.slow
def test_the_examples_of_learned_optimizers_run(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = "docs/learned-optimizers.md"
    (tmp_path / "groups.gin").write_text(*blocks(page, "gin"))
    sizes = samples.overrides(STEPS=1, TASKS=1, EVAL_EPISODES=1, INNER_STEPS=2, **samples.BRIEFLY)
    assert command("train", "groups.gin", *sizes, "--workdir", "groups")[0] == 0
    assert command("train", "mnist_pes", "data/glyphs.gin", *sizes, "--workdir", "run")[0] == 0
    assert command("export", "run", "optimizer")[0] == 0
    exec("\n".join(blocks(page, "python")), names := {})
    assert (names["params"]["w"] != 1).all()
    assert samples.result_of(tmp_path / "runs/regression")["metrics"]["loss"]["mean"] < 1
    assert names["found"].value <= names["found"].best_so_far[0]


@pytest.mark.slow
def test_the_example_of_a_tuner_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(*blocks("docs/representations.md", "python"), names := {})
    assert names["best"] == 1e-2
    result = samples.result_of(tmp_path / "runs/rate-0.01")
    assert result["metrics"]["subspace_distance"]["mean"] < 0.02


def test_the_table_of_results_is_as_the_tool_writes_it():
    page = (ROOT / "docs/results.md").read_text("utf-8")
    assert reproduce.updated(page, {}) == page


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for name, part in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            if part:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                assert part in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles], page
