"""Meta-learning on JAX: one sharded, resumable training loop."""

import importlib
from typing import Any

# Each public name and its module. They load on first use, so that `--help` need not wait for JAX.
_HOMES = {
    "Action": "runtime.periodic",
    "Addresses": "data.addresses",
    "Conv4": "models.conv4",
    "Episode": "data.source",
    "Every": "runtime.periodic",
    "Experiment": "experiment",
    "InputError": "errors",
    "Learner": "learner",
    "MLP": "models.mlp",
    "Meta": "learner",
    "Objective": "learner",
    "Outcome": "learner",
    "Preempted": "errors",
    "Source": "data.source",
    "chain": "optimizers.outer",
    "cifar_fs": "data.cifar_fs",
    "evaluate": "results",
    "from_arrays": "data.arrays",
    "maml": "learners.maml",
    "meta_train": "train",
    "omniglot": "data.omniglot",
    "sinusoid": "data.sinusoid",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'distmeta' has no attribute {name!r}")
    return getattr(importlib.import_module(f"distmeta.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
