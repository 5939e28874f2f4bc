"""Checks and times each contender. These functions run in processes of their own."""

import functools
import tempfile
import time
from pathlib import Path

import numpy as np

import distmeta
from tools.benchmark import ours, peer
from tools.benchmark.optimizers import textbook

JAX = "textbook JAX"
PEERS = {
    "PyTorch": (False, False),
    "torch.func": (False, True),
    "torch.compile": (True, False),
    "torch.compile(vmap)": (True, True),
    JAX: None,
}


def reference(workload):
    """distmeta's first weights, and how far they move the MLP in one window."""
    import jax

    from distmeta.learners.optimizers.networks.network import Seen

    network = getattr(distmeta, workload.network)()
    weights, params = jax.device_get(network.init(jax.random.key(0))), textbook.first_params()
    state, gradient, update = network.start(params), params, jax.jit(network.update)
    for t, (x, y) in enumerate(zip(*(a[0] for a in textbook.random_batches(1, 0)), strict=True)):
        updates, state = update(weights, state, Seen(gradient, params, np.int32(t)))
        params = jax.tree.map(np.add, params, updates)
        gradient = jax.grad(functools.partial(textbook.loss, jax.nn))(params, x, y)
    return weights, jax.tree.map(np.subtract, params, textbook.first_params())


_built = {}


def peer_rate(name, workload, weights, expected, seconds):
    """Inner steps a second. A peer must first move the MLP as distmeta does."""
    if name not in _built:
        if name == JAX:
            from tools.benchmark.optimizers.jax_peer import build
        else:
            from tools.benchmark.optimizers.torch_peer import build
        _built[name] = contender = build(workload, weights, *PEERS[name] or ())
        found = contender.checked(contender.load(textbook.random_batches(1, 0)))
        peer.check_close(name, found, expected)
    batches = [textbook.random_batches(workload.tasks, seed) for seed in range(2)]
    outer_rate = peer.steps_per_second(_built[name], batches, seconds)
    return outer_rate * workload.tasks * workload.unrolls * textbook.WINDOW


def our_rate(workload, seconds, rough_rate):
    """Through `distmeta train`, on random images."""
    inner_steps = workload.unrolls * textbook.WINDOW
    per_line = max(1, round(seconds * rough_rate / inner_steps / workload.tasks / 4))
    settings = {"STEPS": 5 * per_line, "LOG_EVERY": per_line, "TASKS": workload.tasks}
    settings |= {"WINDOW": textbook.WINDOW, "EVAL_EVERY": None, "CHECKPOINT_EVERY": None}
    settings |= {"EVAL_EPISODES": 1, "TUNING_EPISODES": None, "EVAL_INNER_STEPS": 1}
    settings |= {"learned_optimizer.variants": {}, "learned_optimizer.longer": None}
    settings |= {"META_LOSS": "mean"}
    if workload.unrolls == 1:
        settings |= {"Backprop.second_order": False}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _write_noise(folder)
        arguments = [workload.recipe, f"--data={folder}", f"--workdir={folder / 'run'}"]
        ours.train([*arguments, *(f"--gin_param={k}={v!r}" for k, v in settings.items())])
        return ours.logged_rate(folder) * inner_steps


def update_milliseconds(name):
    """One jitted update of a million parameters, by Adam or by an exported optimizer."""
    import jax
    import optax

    shapes = [(784, 512), (512,), (512, 1024), (1024,), (1024, 71), (71,)]
    params = [jax.random.normal(jax.random.key(0), shape) for shape in shapes]
    optimizer = optax.adam(1e-3)
    if name != "Adam":
        options = {"variants": {}, "longer": None, "tuning_problems": None}
        learner = distmeta.learned_optimizer(
            distmeta.Quadratic(), getattr(distmeta, name)(), **options
        )
        experiment = distmeta.Experiment(
            learner, distmeta.problem_data(), optimizer, 1, 1, eval_episodes=1
        )
        with tempfile.TemporaryDirectory() as folder:
            distmeta.meta_train(experiment, f"{folder}/run")
            distmeta.export(f"{folder}/run", f"{folder}/export")
            optimizer = distmeta.load_optimizer(f"{folder}/export")
    update, state, times = jax.jit(optimizer.update, donate_argnums=1), optimizer.init(params), []
    for _ in range(12):
        start = time.perf_counter()
        _, state = jax.block_until_ready(update(params, state, params))
        times.append(time.perf_counter() - start)
    return 1e3 * float(np.median(times[2:]))


def _write_noise(folder):
    rng = np.random.default_rng(0)
    for part, count in (("train", 60_000), ("t10k", 10_000)):
        for kind, shape, top in (("images", (count, 28, 28), 256), ("labels", (count,), 10)):
            header = np.array([0x800 + len(shape), *shape], ">u4").tobytes()
            content = header + rng.integers(top, size=shape, dtype=np.uint8).tobytes()
            (folder / f"{part}-{kind}-idx{len(shape)}-ubyte").write_bytes(content)
