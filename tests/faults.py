"""Actions and models that misbehave, for recipes to import."""

import functools
import resource
import time

import gin
from flax import linen as nn


@gin.configurable
def hang(step, meta):
    time.sleep(3600)


@gin.configurable
def crash(step, meta):
    raise RuntimeError("a bug in the user's code")


@gin.configurable
def fill_disk(step, meta):
    """From now on the logs still fit, but no checkpoint does."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, 12_000))


@gin.configurable
class SlowToTrace(nn.Module):
    @nn.compact
    def __call__(self, x):
        _sleep_once()
        return nn.Dense(1)(x)


_sleep_once = functools.cache(lambda: time.sleep(8))


def at(step, name):
    """The options of `distmeta train` that run one of these at a step."""
    bindings = ["import tests.faults", f"Action.function=@{name}", "Action.every=@fault/Every()"]
    bindings += [f"fault/Every.at=[{step}]", "Experiment.actions=[@Action()]"]
    return [f"--gin_param={binding}" for binding in bindings]
