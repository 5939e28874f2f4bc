"""distmeta on a workload: timed through `distmeta train`, input pipeline and all."""

import json
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import distmeta
from tools.benchmark.workloads import OUTER_RATE, Batch, Weights, Workload

_LINES = 5  # Of the log. The first holds the warm-up and is left out.
_WITHOUT_INNER_LOOP = ("protonet", "r2d2")
_MODELS = {
    "conv4": "models/conv4.gin",
    "resnet12": "models/resnet12.gin",
    "stock": str(Path(__file__).with_name("stock_model.gin")),
}


def on_fixed_batch(
    workload: Workload, batch: Batch, dtype: str = "float32", **loop: Any
) -> "distmeta.Experiment":
    """Steps on this batch. After the first, the optimizer's state holds the meta-gradient."""
    import optax

    from tools.benchmark.stock_model import StockConv4

    module = distmeta.MLP(1, (workload.filters,) * 2)
    if workload.model == "resnet12":
        module = distmeta.ResNet12(workload.ways, workload.filters)
    elif workload.model == "stock":
        module = StockConv4(workload.ways, workload.filters)
    elif workload.pool:
        module = distmeta.Conv4(workload.ways, workload.filters, workload.pool)
    arguments = [distmeta.Network(module, transductive=workload.transductive, dtype=dtype)]
    if workload.learner not in _WITHOUT_INNER_LOOP:
        arguments.append(distmeta.InnerLoop(workload.inner_rate, workload.inner_steps, **loop))
    learner = getattr(distmeta, workload.learner)(*arguments)
    arrays = *batch, np.tile(np.arange(workload.ways), (workload.tasks, 1))
    data = distmeta.Source(
        name="fixed", sample=lambda at: distmeta.Episode(*(x[at.indices] for x in arrays))
    )
    optimizer = optax.chain(optax.trace(0), optax.adam(OUTER_RATE))
    return distmeta.Experiment(learner, data, optimizer, steps=1, tasks=workload.tasks)


def platform() -> str:
    import jax

    return jax.default_backend()


def first_step(workload: Workload, weights: Weights, batch: Batch) -> tuple[Weights, float]:
    """The meta-gradient of the compiled step, and a step's time."""
    # Not at the top, as the peers' processes import this module too.
    from distmeta.runtime import fitting, tuning
    from distmeta.runtime.plan import make_plan

    step = fitting.compiled(make_plan(on_fixed_batch(workload, batch)))
    return meta_gradient(step, weights), tuning.seconds_a_step(step)


def meta_gradient(step: Any, weights: Weights) -> Weights:
    """What the step of `on_fixed_batch` hands to its optimizer, at these weights."""
    import jax
    from flax import traverse_util

    plan = step.plan
    meta = distmeta.Meta({"model": traverse_util.unflatten_dict(weights, sep="/")})
    state = plan.placed(plan.portable(plan.initial_state())._replace(meta=meta))
    state, _ = step.checked()(state, plan.block(0), plan.seed, np.int32(1))
    gradient = jax.tree.map(np.array, state.optimizers["train"][0].trace["model"])
    return traverse_util.flatten_dict(gradient, sep="/")


def train_arguments(workload: Workload, steps_per_line: int, folder: Path) -> list[str]:
    """The arguments of `distmeta train` for a short run of the workload in `folder`."""
    settings = {
        "STEPS": steps_per_line * _LINES,
        "LOG_EVERY": steps_per_line,
        "TASKS": workload.tasks,
        "SHOTS": workload.shots,
        "QUERIES": workload.queries,
        "OUTER_RATE": OUTER_RATE,
        "TRANSDUCTIVE": workload.transductive,
        "EVAL_EVERY": None,
        "CHECKPOINT_EVERY": None,
        "EVAL_EPISODES": 1,
    }
    if workload.learner not in _WITHOUT_INNER_LOOP:
        settings |= {"INNER_STEPS": workload.inner_steps, "INNER_RATE": workload.inner_rate}
    recipes, data = ["sinusoid_maml"], []
    if not workload.pool:
        settings |= {"MLP.hidden": (workload.filters,) * 2}
    else:
        side, _, channels = workload.shape
        settings |= {"FILTERS": workload.filters, "IMAGE_SIZE": side}
        settings |= {"TRAIN_WAYS": workload.ways}
        if workload.learner != "protonet":
            settings |= {"WAYS": workload.ways}
        settings |= {"POOL": workload.pool} if workload.model == "conv4" else {}
        recipes = ["omniglot_maml" if channels == 1 else "cifar_fs_maml", _MODELS[workload.model]]
        data = ["--data", str(_write_noise(folder / "images.zip", workload))]
    overrides = [f"--gin_param={name}={value!r}" for name, value in settings.items()]
    learner = f"learners/{workload.learner}.gin"
    return [*recipes, learner, *data, *overrides, "--workdir", str(folder / "run")]


def train(arguments: list[str]) -> None:
    command = [sys.executable, "-m", "distmeta", "train", *arguments]
    finished = subprocess.run(command, capture_output=True, text=True)
    if finished.returncode:
        raise RuntimeError(finished.stderr)


def logged_rate(folder: Path) -> float:
    """Tasks per second over the run in `folder`."""
    lines = map(json.loads, (folder / "run" / "metrics.jsonl").read_text().splitlines())
    rates = [line["tasks_per_second"] for line in lines if line["split"] == "train"][1:]
    return len(rates) / sum(1 / rate for rate in rates)


def tasks_per_second(workload: Workload, steps: int) -> float:
    """Over about so many outer steps, after a warm-up."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = train_arguments(workload, max(1, steps // (_LINES - 1)), Path(folder))
        train(arguments)
        return logged_rate(Path(folder))


def _write_noise(path: Path, workload: Workload) -> Path:
    """Random images in class folders, laid out so that both image recipes read them."""
    rng, channels = np.random.default_rng(0), workload.shape[2]
    each = max(16, workload.shots + workload.queries)
    with zipfile.ZipFile(path, "w") as archive:
        for label, number in np.ndindex(100 if channels > 1 else 240, each):
            pixels = rng.integers(256, size=workload.shape, dtype=np.uint8).squeeze()
            with archive.open(f"data/character{label}/{number}.png", "w") as file:
                Image.fromarray(pixels).save(file, "png")
    return path
