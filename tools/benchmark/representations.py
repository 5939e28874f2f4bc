"""MetaTNE's meta step beside its literal form, and LiSSA beside a loop of single jitted steps.

Usage: .venv/bin/python -m tools.benchmark.representations
"""

import functools
import statistics
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import distmeta
from distmeta.core.addresses import grid
from distmeta.learners.representations.graphs.metatne import odds
from distmeta.models.architectures.set_transformer import each_with
from distmeta.runtime.mesh import use_cpu_devices
from distmeta.runtime.plan import make_plan
from distmeta.runtime.step import lower_steps
from tools.benchmark import ours

ROUNDS = 3


class Literal(distmeta.SetTransformer):
    """Runs the whole block for every query."""

    def first(self, block, support, queries, train):
        return block(each_with(support, queries), train)


def meta_step_timer(transformer, data):
    """The paper's sizes: 64 episodes, on a table of BlogCatalog's size."""
    learner = distmeta.metatne(transformer, decay=1e9, decay_every=1, baselines=False)
    tasks = {"train": 64, "structure": 2}
    plan = make_plan(distmeta.Experiment(learner, data, optax.adam(1e-3), 1000, tasks))
    run, block = lower_steps(plan).compile(), plan.block(0)
    state = run(plan.initial_state(), block, plan.seed, np.int32(2))[0]

    def seconds():
        nonlocal state
        end, start = np.int32(state.step + 3), time.perf_counter()
        state = jax.block_until_ready(run(state, block, plan.seed, end)[0])
        return (time.perf_counter() - start) / 3

    return seconds


def metatne():
    rng, forms = np.random.default_rng(0), (Literal(), distmeta.SetTransformer())
    sets = [rng.normal(size=(count, 128)) for count in (10, 20, 30)]
    weights = forms[0].init(jax.random.key(0), *sets[:2], False)["params"]
    literal, shared = (odds(form, weights, *sets) for form in forms)
    with tempfile.TemporaryDirectory() as folder:
        for name, high, count in (("edges", 10_312, 300_000), ("labels", (10_312, 39), 14_000)):
            np.savetxt(f"{folder}/{name}.txt", rng.integers(high, size=(count, 2)), "%d")
        data = distmeta.graph(folder)
    timers = [meta_step_timer(form, data) for form in forms]
    slow, fast = np.median([[timer() for timer in timers] for _ in range(ROUNDS)], 0)
    print(f"MetaTNE: literal {slow * 1e3:.0f} ms, shared {fast * 1e3:.0f} ms, {slow / fast:.2f}x")
    print(f"  Their logits differ by {abs(literal - shared).max():.0e} at most.")


@functools.partial(jax.jit, donate_argnums=(0, 1))
def single_step(phi, key, matrix):
    """That of `synthetic_lissa`, with all its draws taken at once."""
    key, draw = jax.random.split(key)
    drawn = jax.random.randint(draw, (41,), 0, 50)
    column, (main, *rows) = matrix[:, drawn[0]], drawn[1:].reshape(5, 8)
    kappa = 1.9 / jnp.sum(phi**2, 1).max()

    def estimate(samples, others):
        v = b = kappa * column[others] @ phi[others] / 8
        for sample in phi[samples]:
            v = b + v - kappa * sample * (sample @ v)
        return v

    errors = phi[main] @ estimate(*rows[:2]) - column[main]
    return phi.at[main].add(-0.01 * jnp.outer(errors, estimate(*rows[2:]))), key


def single_steps_per_second(steps=50_000):
    source = distmeta.synthetic_matrix()
    matrix = jnp.array(source.sample(grid(0, "val", np.zeros(1, int), np.arange(50))).T)
    phi, key = single_step(jax.random.normal(jax.random.key(0), (50, 3)), jax.random.key(1), matrix)
    start = time.perf_counter()
    for _ in range(steps):
        phi, key = single_step(phi, key, matrix)
    phi = np.array(phi)
    rate = steps / (time.perf_counter() - start)
    cosines = np.linalg.svdvals(np.linalg.qr(phi).Q.T @ source.resident("val").basis)
    if not cosines.min() > 0.9:
        raise RuntimeError("The loop of single steps did not find the subspace.")
    return rate


def our_steps_per_second():
    with tempfile.TemporaryDirectory() as folder:
        settings = "STEPS=500000", "LOG_EVERY=100000", "EVAL_EVERY=None"
        arguments = [f"--workdir={folder}/run", *(f"--gin_param={x}" for x in settings)]
        ours.train(["synthetic_lissa", *arguments])
        return ours.logged_rate(Path(folder))


def lissa():
    pairs = [(single_steps_per_second(), our_steps_per_second()) for _ in range(ROUNDS)]
    theirs, mine = map(statistics.median, zip(*pairs, strict=True))
    print(f"LiSSA: single steps {theirs:,.0f}/s, distmeta {mine:,.0f}/s, {mine / theirs:.1f}x")


if __name__ == "__main__":
    use_cpu_devices()
    jax.config.update("jax_default_matmul_precision", "highest")
    lissa()
    metatne()
