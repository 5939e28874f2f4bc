"""distmeta on a workload: timed through `distmeta train`, input pipeline and all."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

import distmeta
from tools.benchmark.workloads import OUTER_RATE, WAYS, Batch, Weights, Workload

_LINES = 5  # Of the log. The first holds the warm-up and is left out.


def on_fixed_batch(workload: Workload, batch: Batch, mode: str = "mixed") -> "distmeta.Experiment":
    """One step on this batch, after which the optimizer's state is the meta-gradient."""
    import optax

    model = (
        distmeta.Conv4(WAYS, workload.filters, workload.pool) if workload.pool else distmeta.MLP(1)
    )
    learner = distmeta.maml(
        model, workload.inner_rate, workload.inner_steps, transductive=True, mode=mode
    )
    data = distmeta.Source(
        name="fixed", sample=lambda at: distmeta.Episode(*(x[at.indices] for x in batch))
    )
    return distmeta.Experiment(learner, data, optax.trace(0), steps=1, tasks=workload.tasks)


def gradient(workload: Workload, weights: Weights, batch: Batch) -> Weights:
    """The meta-gradient that the compiled training step hands to its optimizer."""
    # Not at the top, as the peers' processes import this module too.
    import jax
    from flax import traverse_util

    from distmeta.runtime.plan import make_plan
    from distmeta.runtime.step import lower_steps

    experiment = on_fixed_batch(workload, batch)
    with jax.default_matmul_precision(experiment.matmul_precision):
        plan = make_plan(experiment)
        meta = distmeta.Meta(traverse_util.unflatten_dict(weights, sep="/"))
        state = plan.placed(plan.portable(plan.initial_state())._replace(meta=meta))
        state, _ = lower_steps(plan).compile()(state, plan.block(0), plan.seed, np.int32(1))
    return traverse_util.flatten_dict(jax.device_get(state.optimizers["train"].trace), sep="/")


def train_arguments(workload: Workload, steps_per_line: int, folder: Path) -> list[str]:
    """The arguments of `distmeta train` for a short run of the workload in `folder`."""
    settings = {
        "STEPS": steps_per_line * _LINES,
        "LOG_EVERY": steps_per_line,
        "TASKS": workload.tasks,
        "SHOTS": workload.shots,
        "QUERIES": workload.queries,
        "INNER_STEPS": workload.inner_steps,
        "INNER_RATE": workload.inner_rate,
        "OUTER_RATE": OUTER_RATE,
        "TRANSDUCTIVE": True,
        "EVAL_EVERY": None,
        "CHECKPOINT_EVERY": None,
        "EVAL_EPISODES": 1,
    }
    arguments = ["sinusoid_maml"]
    if workload.pool:
        side, _, channels = workload.shape
        settings |= {"POOL": workload.pool, "FILTERS": workload.filters, "IMAGE_SIZE": side}
        recipe = "omniglot_maml" if channels == 1 else "cifar_fs_maml"
        arguments = [recipe, "--data", str(_write_noise(folder / "images.zip", workload))]
    overrides = [f"--gin_param={name}={value!r}" for name, value in settings.items()]
    return [*arguments, *overrides, "--workdir", str(folder / "run")]


def logged_rate(folder: Path) -> float:
    """Tasks per second over the run in `folder`."""
    lines = map(json.loads, (folder / "run" / "metrics.jsonl").read_text().splitlines())
    rates = [line["tasks_per_second"] for line in lines if line["split"] == "train"][1:]
    return len(rates) / sum(1 / rate for rate in rates)


def tasks_per_second(workload: Workload, steps_per_line: int, folder: Path) -> float:
    arguments = train_arguments(workload, steps_per_line, folder)
    command = [sys.executable, "-m", "distmeta", "train", *arguments]
    finished = subprocess.run(command, capture_output=True, text=True)
    if finished.returncode:
        raise RuntimeError(finished.stderr)
    return logged_rate(folder)


def _write_noise(path: Path, workload: Workload) -> Path:
    """Random images in class folders, laid out so that both image recipes read them."""
    rng = np.random.default_rng(0)
    with zipfile.ZipFile(path, "w") as archive:
        for label, number in np.ndindex(60, 20):
            pixels = rng.integers(256, size=workload.shape, dtype=np.uint8).squeeze()
            with archive.open(f"data/character{label}/{number}.png", "w") as file:
                Image.fromarray(pixels).save(file, "png")
    return path
