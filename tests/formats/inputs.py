"""The files, commands and program from which the runs and exports in `1/` were written."""

import numpy as np
import optax
from PIL import Image

import distmeta
from tests import samples

NETS = """import gin
from flax import linen as nn


@gin.configurable
class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(1, name="head")(nn.relu(nn.Dense(4)(x)))
"""
_SHORT = {"STEPS": 6, "TASKS": 2, "EVAL_EVERY": None, "CHECKPOINT_EVERY": None, "EVAL_EPISODES": 20}
_TABLE = {"DATA_PATH": "loads.csv", "TASK_COLUMN": "device", "TARGET_COLUMN": "load"}
_IMAGES = {"SHOTS": 1, "IMAGE_SIZE": 16, "FILTERS": 2}
_GRAPH = {"DATA_PATH": "graph", "EDGES": 8, "FEATURES": 4}
_GRAPH |= {f"SetTransformer.{name}": 4 for name in ("attention", "hidden")}
_SETTINGS = {
    "table": ("table_r2d2", _TABLE | {"TableNet.hidden": 4}),
    "signals": ("signal_protonet", {"DATA_PATH": "eeg.npz", "FILTERS": 2, "Conv1D.hidden": 4}),
    "maml": ("folder_maml", _IMAGES | {"DATA_PATH": "photos"}),
    "deep": ("folder_protonet", _IMAGES | {"DATA_PATH": "scans"}),
    "graph": ("graph_metatne", _GRAPH),
    "matrix": ("matrix_lissa", {"DATA_PATH": "matrix.npy", "BATCH": 8}),
    "optimizer": ("quadratic_lstm", samples.BRIEFLY | {"INNER_STEPS": 4, "LSTM.hidden": (2,)}),
    "rule": ("mixture_unsupervised", samples.TINY_RULE),
    "own": ("own.gin", _TABLE),
}
COMMANDS = {
    name: ["train", recipe, *samples.overrides(**_SHORT | settings)]
    for name, (recipe, settings) in _SETTINGS.items()
}
# The support and the queries from which each `answers.csv` was predicted.
QUESTIONS = {
    "table": ("known.csv", "unknown.csv"),
    "own": ("known.csv", "unknown.csv"),
    "signals": ("known.npz", "unknown.npz"),
    "maml": ("known", "unknown"),
    "deep": ("known scans", "unknown scans"),
    "graph": ("nodes.csv", "asked.csv"),
}


def write(here):
    header, *rows = samples.table_rows(2, seed=1)
    samples.write_rows(here / "loads.csv", samples.table_rows())
    samples.write_rows(here / "known.csv", [header, *rows[::2]])
    samples.write_rows(here / "unknown.csv", [header, *rows[1::4]])
    for seed, (name, count) in enumerate({"eeg": 12, "known": 2, "unknown": 1}.items()):
        np.savez(
            here / name, **dict(zip("xy", samples.waves(range(1, 9), count, seed), strict=True))
        )
    for names, classes, numbers in (
        (("photos", "scans"), range(15), range(6)),
        (("known", "known scans"), [20, 21, 22], [0]),
        (("unknown", "unknown scans"), [20, 21, 22], [1]),
    ):
        samples.write_folder(here / names[0], classes, numbers)
        for file in samples.write_folder(here / names[1], classes, numbers).glob("*/*"):
            Image.fromarray(8 * np.array(Image.open(file), np.uint16)[..., 0]).save(file)
    (here / "graph").mkdir()
    samples.write_graph(here / "graph")
    (here / "nodes.csv").write_text("1,1\n2,0\n3,0\n")
    (here / "asked.csv").write_text("4\n5\n6\n")
    np.save(here / "matrix.npy", np.random.default_rng(0).normal(size=(12, 30)))
    (here / "nets.py").write_text(NETS)
    (here / "own.gin").write_text('include "table_r2d2.gin"\nimport nets\nMODEL = @Net()\n')


def from_python(steps=6):
    inputs = np.random.default_rng(0).normal(size=(120, 3))
    data = distmeta.from_arrays(inputs, np.arange(120) % 20, distmeta.Sampling(2, 1, 2))
    learner = distmeta.maml(distmeta.MLP(2, (4,)))
    return distmeta.Experiment(learner, data, optax.adam(0.01), steps, 2, eval_episodes=20)
