"""A meta-trained optimizer, put to work elsewhere."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import distmeta
from distmeta import LSTM, Backprop, Fixed, Group, Groups, InputError, Quadratic
from distmeta.core.named_arrays import named_arrays, unflatten
from distmeta.learners.optimizers.networks import described
from tests import samples, toys
from tests.learners.test_learned_optimizer import BOWL, Descent
from tests.samples import overrides

ALONE = {"variants": {}, "longer": None, "tuning_problems": None}
NETWORKS = [LSTM((4,)), distmeta.RNNprop((3,)), distmeta.PerParameterMLP((4,)), distmeta.SmallFC()]
MIXED = Groups(
    [*(Group(str(i), [f"{i}"], n) for i, n in enumerate(NETWORKS)), Group("rest", ["*"], Fixed())]
)


def trained(folder, problem, network, particles=1, **changes):
    learner = distmeta.learned_optimizer(
        problem, network, Backprop(4), 8, particles=particles, **ALONE
    )
    settings = {"learner": learner, "data": distmeta.problem_data(), "tasks": 1, "steps": 2}
    run = distmeta.meta_train(toys.experiment(**settings | changes), folder / "run")
    distmeta.export(folder / "run", folder / "export")
    shutil.rmtree(folder / "run")
    return folder / "export", run


@pytest.fixture(scope="module")
def lstm(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("lstm"), Quadratic(2, 2), LSTM((4,), scale=0.01))[0]


@pytest.mark.slow
def test_an_export_repeats_its_result_in_a_plain_optax_loop_from_a_saved_state(tmp_path):
    first = [np.full((2, 3), i + 1, np.float32) for i in range(5)]

    def loss(params, key=None):
        return sum((x**2).sum() for x in params)

    export, run = trained(tmp_path, (lambda key: first, loss), MIXED)
    optimizer = optax.chain(optax.identity(), distmeta.load_optimizer(export))
    params, state = first, optimizer.init(first)
    for point in run.result["by_inner_step"]["loss"][1:]:
        saved = safetensors.numpy.save(named_arrays(jax.device_get(state)))
        state = unflatten(safetensors.numpy.load(saved), optimizer.init(first))
        updates, state = optimizer.update(jax.grad(loss)(params), state, params)
        params = optax.apply_updates(params, updates)
        assert loss(params) == pytest.approx(point["mean"], rel=1e-6)

    odd = [jnp.ones((), "bfloat16"), jnp.ones((2, 0)), {"a": None, "b": jnp.ones(3, "float16")}]
    odd += [(jnp.ones((2, 1, 2), "bfloat16"), jnp.ones(0)), jnp.ones(2, "bfloat16")]
    updates, state = optimizer.update(odd, optimizer.init(odd), odd)
    assert jax.tree.map(jax.typeof, updates) == jax.tree.map(jax.typeof, odd)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves((updates, state)))
    assert jax.tree.map(jnp.result_type, state) == jax.tree.map(
        jnp.result_type, optimizer.init(odd)
    )
    with pytest.raises(InputError, match="needs the parameters"):
        optimizer.update(odd, state)


def test_every_network_is_rebuilt_from_its_description():
    network = Groups(
        (
            Group("a", ("x",), LSTM((3,), 0.5, None, (3, 3))),
            Group("b", ("*",), distmeta.Swarm(box=(0.0, 2.0))),
        )
    )
    assert described.rebuilt(json.loads(json.dumps(described.described(network)))) == network


def test_a_users_own_network_must_be_given_again(tmp_path):
    export, run = trained(tmp_path, BOWL, Descent())
    with pytest.raises(InputError, match=r"Descent.*Pass that as `network`"):
        distmeta.load_optimizer(export)
    optimizer = distmeta.load_optimizer(export, Descent())
    assert optimizer.update(1.0, optimizer.init(1.0))[0] == -run.meta.params["rate"]

    starts, rate = {"a": np.array([[4.0, 0], [0, 2], [np.nan, 0]])}, run.meta.params["rate"]
    found = distmeta.minimise(lambda x: x["a"] @ x["a"] / 2, starts, export, 5, Descent())
    np.testing.assert_allclose(found.best_so_far, 2 * (1 - rate) ** (2 * np.arange(6)), 1e-5)
    np.testing.assert_allclose(found.x["a"], [0, 2 * (1 - rate) ** 5], 1e-5)


@pytest.mark.slow
def test_a_swarm_minimises_with_any_number_of_particles_and_coordinates(tmp_path):
    swarm = distmeta.Swarm((4,), entropy=0)
    export, _ = trained(
        tmp_path, Quadratic(1, 1), swarm, particles=3, steps=300, tasks=8, eval_every=None
    )

    def objective(x):
        return ((x - 1) ** 2).sum()

    starts = np.random.default_rng(0).uniform(-1, 0, (5, 2))
    found = distmeta.minimise(objective, starts, export, steps=8)
    assert found.best_so_far[0] == pytest.approx(min(map(objective, starts)))
    assert objective(found.x) == found.value == found.best_so_far[-1] < 0.1 * found.best_so_far[0]
    optimizer = distmeta.load_optimizer(export)
    with pytest.raises(InputError, match=r"distmeta\.minimise"):
        optimizer.update(starts, optimizer.init(starts), starts)
    with pytest.raises(InputError, match="must return a scalar"):
        distmeta.minimise(lambda x: x, starts, export)
    with pytest.raises(InputError, match="a row for each particle"):
        distmeta.minimise(objective, [starts, starts[1:]], export)


@pytest.mark.slow
@pytest.mark.parametrize("where", ["inner", "outer"])
def test_it_is_bound_in_gin_and_may_not_change_on_resume(where, lstm, command, tmp_path):
    own, run = shutil.copytree(lstm, tmp_path / "own"), tmp_path / "run"
    arguments = "train", "sinusoid_maml", f"optimizers/learned_{where}.gin", "--workdir", run
    arguments += (*overrides(LEARNED_OPTIMIZER=str(own), STEPS=3, TASKS=2, EVAL_EPISODES=2),)
    assert command(*arguments)[0] == 0
    assert samples.logged(run)[-1]["skipped_steps"] == 0
    assert ("optimizers.train.memory.0.cell" in samples.last_state(run)) == (where == "outer")
    x = np.linspace(-1, 1, 5, dtype=np.float32)[:, None]
    expected = distmeta.load(run).adapt(x, x**2).predict(x)
    assert command("export", run, tmp_path / "model")[0] == 0

    shutil.rmtree(own)
    assert distmeta.load(tmp_path / "model").adapt(x, x**2).predict(x).equals(expected)
    assert str(tmp_path) not in (tmp_path / "model/config.gin").read_text()
    trained(tmp_path / "other", Quadratic(2, 2), LSTM((4,), scale=0.01), seed=1)[0].rename(own)
    status, _, err = command(*arguments)
    assert (status, "holds a run with other settings" in err) == (2, True)
    for other in (("eval", run), ("export", run, tmp_path / "second")):
        assert command(*other)[0] == (2 if where == "inner" else 0)
    with pytest.raises(InputError, match="does not hold a learned optimizer"):
        distmeta.load_optimizer(run)
    with pytest.raises(InputError, match="load_optimizer"):
        distmeta.load(own)
