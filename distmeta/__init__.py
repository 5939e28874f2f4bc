"""Meta-learning on JAX: one sharded, resumable training loop."""

import importlib
from typing import Any

# Each public name and its module. They load on first use, so that `--help` need not wait for JAX.
_HOMES = {
    "Action": "runtime.periodic",
    "Addresses": "data.addresses",
    "Augmentation": "data.augmentation",
    "Backbone": "backbone",
    "Conv1D": "models.conv1d",
    "Conv4": "models.conv4",
    "Episode": "data.source",
    "Every": "runtime.periodic",
    "Experiment": "experiment",
    "Fit": "learners.few_shot",
    "InnerLoop": "learners.inner_loop",
    "InputError": "errors",
    "Learner": "learner",
    "MLP": "models.mlp",
    "Meta": "learner",
    "Method": "learners.few_shot",
    "Network": "learners.network",
    "Objective": "learner",
    "Outcome": "learner",
    "Preempted": "errors",
    "Pretrained": "models.pretrained",
    "ResNet12": "models.resnet12",
    "Sampling": "data.sampling",
    "Source": "data.source",
    "TableNet": "models.table_net",
    "WarmStart": "warm_start",
    "anil": "learners.anil",
    "chain": "optimizers.outer",
    "cifar_fs": "data.cifar_fs",
    "evaluate": "results",
    "export": "serving.exports",
    "finetune": "learners.finetune",
    "fomaml": "learners.maml",
    "from_arrays": "data.arrays",
    "image_folder": "data.image_folder",
    "imaml": "learners.imaml",
    "kernel_axes": "optimizers.outer",
    "load": "serving.model",
    "maml": "learners.maml",
    "maml_plus_plus": "learners.maml_plus_plus",
    "meta_sgd": "learners.meta_sgd",
    "meta_train": "train",
    "mini_imagenet": "data.mini_imagenet",
    "mixture": "data.mixture",
    "omniglot": "data.omniglot",
    "outer_optimizer": "optimizers.outer",
    "proto_maml": "learners.proto_maml",
    "protonet": "learners.protonet",
    "r2d2": "learners.r2d2",
    "reptile": "learners.reptile",
    "signals": "data.signals",
    "sinusoid": "data.sinusoid",
    "table": "data.table",
    "tfds_images": "data.tfds_images",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'distmeta' has no attribute {name!r}")
    return getattr(importlib.import_module(f"distmeta.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
