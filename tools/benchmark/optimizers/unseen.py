"""Scores the shipped optimizer beside AdamW, Muon and its own start, on problems new to it.

Usage: python -m tools.benchmark.optimizers.unseen --text FOLDER [--mnist PATH]

Each gets the same schedule, and the same search for its rate on the validation split. The score is
the loss on the test split, over seeds that the search did not use.
"""

import argparse
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import stats

import distmeta
from distmeta.learners.optimizers.networks.network import METHODS
from distmeta.learners.optimizers.scheduled import schedule
from distmeta.learners.optimizers.tuned import sweep
from distmeta.serving.optimizer import transformation
from tools.benchmark.optimizers.unseen_problems import Problem, problems

_DECADES = range(-4, 0)
_SEEDS = range(1, 9)

Make = Callable[[optax.Schedule], optax.GradientTransformation]


def untrained(rate: optax.Schedule) -> optax.GradientTransformation:
    network = distmeta.Celo2(rate=1.0)
    start = transformation(network, network.init(jax.random.key(0)))
    return optax.chain(start, optax.scale_by_learning_rate(rate, flip_sign=False))


def last_loss(problem: Problem, make: Make, data: tuple, peak: float, seed: int) -> jax.Array:
    (x, y), held_out = data
    optimizer = make(schedule(peak, problem.steps))

    def loss(params: dict, x: jax.Array, y: jax.Array) -> jax.Array:
        return problem.loss(problem.model.apply(params, x), y).mean()

    def step(carry: tuple, key: jax.Array) -> tuple[tuple, None]:
        (params, state), rows = carry, jax.random.randint(key, (problem.batch,), 0, len(x))
        updates, state = optimizer.update(jax.grad(loss)(params, x[rows], y[rows]), state, params)
        return (optax.apply_updates(params, updates), state), None

    keys = jax.random.split(jax.random.key(seed), 1 + problem.steps)
    params = problem.model.init(keys[0], x[:1])
    (params, _), _ = jax.lax.scan(step, (params, optimizer.init(params)), keys[1:])
    return jnp.nan_to_num(loss(params, *held_out), nan=jnp.inf, posinf=jnp.inf)


def tested(problem: Problem, make: Make) -> tuple[float, np.ndarray]:
    """The rate that validated best, and each seed's loss."""
    run = jax.jit(functools.partial(last_loss, problem, make))
    splits = jax.device_put(problem.splits)
    val, test = ((splits["train"], splits[name]) for name in ("val", "test"))
    rate = 10.0 ** sweep(lambda p: [run(val, 10.0 ** p.item(), 0)], 1, _DECADES).item()
    return rate, np.array([run(test, rate, seed) for seed in _SEEDS], float)


def gain(ours: np.ndarray, other: np.ndarray) -> str:
    """How much lower our loss is, with Student's 95% interval over paired seeds."""
    percent = 100 * (other - ours) / other.mean()
    width = stats.t.ppf(0.975, len(percent) - 1) * stats.sem(percent)
    return f"{percent.mean():.1f} ± {width:.1f}%"


def main(options: argparse.Namespace) -> None:
    ours = functools.partial(distmeta.pretrained_optimizer, weights=options.weights)
    others = {"AdamW": METHODS["adamw"], "Muon": METHODS["muon"], "its start": untrained}
    titles = "Problem", "Loss", "Rate", *(f"Gain over {name}" for name in others), "Diverged"
    print(f"| {' | '.join(titles)} |\n| --- |{' ---: |' * (len(titles) - 1)}")
    for name, problem in problems(options.mnist, options.text).items():
        rate, losses = tested(problem, ours)
        gains = [gain(losses, tested(problem, make)[1]) for make in others.values()]
        cells = name, f"{losses.mean():.4f}", f"{rate:.2g}", *gains, str(np.isinf(losses).sum())
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", required=True, help="a folder of ten text files or more")
    parser.add_argument("--mnist", help="or it is downloaded")
    parser.add_argument("--weights", help="others than those that are shipped")
    main(parser.parse_args())
