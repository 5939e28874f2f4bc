import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.linalg import subspace_angles

import distmeta
from distmeta import Draws, InputError
from distmeta.core.addresses import grid
from distmeta.core.source import WithResident
from distmeta.data.matrices.entries import States, Truth
from distmeta.gradients.solvers.lissa import lissa
from distmeta.learners.representations.subspace import features, measured
from distmeta.runtime.plan import make_plan, one_task
from distmeta.runtime.step import lower_steps
from tests import samples, toys

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
SOURCE = distmeta.synthetic_matrix(2, 6, 5, "normal", Draws(9, 7, 4))
MATRIX = SOURCE.sample(grid(0, "val", np.zeros(1, int), np.arange(5))).T
TASK = WithResident(one_task(toys.experiment(data=SOURCE), "train", True), SOURCE.resident("train"))


def gradient(learner, meta, task):
    def surrogate(params):
        return learner.objectives["train"].contribute(meta._replace(params=params), (), task, KEY)

    return jax.grad(surrogate, has_aux=True)(meta.params)


def lissa_matrix(samples, kappa):
    estimate = identity = kappa * np.eye(samples.shape[1])
    for sample in samples:
        estimate = identity + estimate - kappa * np.outer(sample, sample @ estimate)
    return estimate


def test_the_oracle_over_all_entries_gives_half_the_true_gradient():
    learner = distmeta.subspace("oracle")
    meta, total = learner.init(KEY, TASK), 0
    for column in MATRIX.T:
        own = TASK.own._replace(main=States(np.arange(6), None, column), whole=column)
        total += gradient(learner, meta, TASK._replace(own=own))[0]["features"]["table"]
    exact = jax.grad(lambda phi: ((phi @ jnp.linalg.pinv(phi) @ MATRIX - MATRIX) ** 2).sum())
    np.testing.assert_allclose(total, exact(meta.params["features"]["table"]) / 2, atol=1e-4)


@pytest.mark.parametrize("how", ["exact", "sampled", "running", "naive", "naive++", "explicit"])
def test_each_estimators_gradient(how):
    is_lissa = how in ("exact", "sampled", "running")
    learner = distmeta.subspace(norm=how, kappa=1.5) if is_lissa else distmeta.subspace(how)
    meta, task = learner.init(KEY, TASK), TASK.own
    phi, column = np.array(meta.params["features"]["table"]), MATRIX[:, task.column]
    norms, estimates = (phi**2).sum(1), []
    if how == "running":
        assert meta.shared == pytest.approx(norms.max())
        meta = meta._replace(shared=7.0)
    for rows, others in zip(task.covariance.rows, task.weight.rows, strict=True):
        largest = {"sampled": norms[rows].max(), "running": 7}.get(how, norms.max())
        naive = 7 * np.linalg.inv(phi[rows].T @ phi[rows])
        inverse = lissa_matrix(phi[rows], 1.5 / largest) if is_lissa else naive
        estimates.append(inverse @ phi[others].T @ column[others] / 4)
    if how in ("naive", "explicit"):
        estimates = [estimates[0] if how == "naive" else meta.params["weights"][task.column]] * 2
    errors, expected = (phi @ estimates[0] - column)[task.main.rows], np.zeros_like(phi)
    np.add.at(expected, task.main.rows, np.outer(errors, estimates[1]))
    found, outcome = gradient(learner, meta, TASK)
    np.testing.assert_allclose(found["features"]["table"], expected, atol=1e-4, rtol=1e-4)
    if how == "explicit":
        expected = np.outer(np.arange(5) == task.column, errors @ phi[task.main.rows])
        np.testing.assert_allclose(found["weights"], expected, atol=1e-4)
    if how == "running":
        shared = learner.objectives["train"].update_shared(7.0, outcome.statistics)
        assert shared == pytest.approx(6.93 + 0.01 * norms[task.covariance.rows].max(1).mean())


def test_the_mean_of_lissa():
    phi = RNG.normal(size=(20, 3))
    covariance, kappa, b = phi.T @ phi / 20, 1 / (phi**2).sum(1).max(), np.array([1.0, -2, 0.5])
    found = jax.vmap(lissa, (0, None, None))(phi[RNG.integers(20, size=(100_000, 8))], b, kappa)
    left = np.linalg.matrix_power(np.eye(3) - kappa * covariance, 9)
    np.testing.assert_allclose(found.mean(0), np.linalg.solve(covariance, b - left @ b), atol=3e-3)


@pytest.mark.parametrize("rank", [1, 3])
def test_the_metrics_depend_on_the_span_alone(rank):
    phi, top = RNG.normal(size=(6, rank)), np.linalg.svd(MATRIX)[0][:, :rank]
    angles, residual = subspace_angles(phi, top), np.linalg.lstsq(phi, MATRIX)[1]
    expected = {"subspace_distance": np.mean(np.sin(angles) ** 2), "frob_norm": residual.sum()}
    expected |= {"cosine_similarity": np.linalg.norm(np.cos(angles)), "loss": residual.mean()}
    expected |= (
        {"grassmann_distance": np.linalg.norm(angles)}
        if rank > 1
        else {"dot_product": np.cos(angles[0])}
    )
    for each in (phi, phi @ RNG.normal(size=(rank, rank))):
        found = jax.vmap(measured, (None, 1, None))(each, MATRIX, Truth(None, top, 5))
        norm = {"feature_norm": np.linalg.norm(each) / 6}
        assert {k: float(x.mean()) for k, x in found.items()} == pytest.approx(
            expected | norm, 1e-3
        )


@functools.cache
def median_distance(estimator, batch, rate, steps):
    """Over five problems."""
    distances, run, learner = [], None, distmeta.subspace(estimator)
    for seed in range(5):
        data = distmeta.synthetic_matrix(draws=Draws(batch, batch, batch), seed=seed)
        experiment = distmeta.Experiment(learner, data, optax.sgd(rate), steps, 1, seed)
        plan = make_plan(experiment, jax.devices()[:1])
        run, state = run or lower_steps(plan).compile(), plan.initial_state()
        for i in range(steps // plan.block_steps):
            state, _ = run(state, plan.block(i), plan.seed, np.int32((i + 1) * plan.block_steps))
        angles = subspace_angles(state.meta.params["features"]["table"], data.resident("val").basis)
        distances.append(np.mean(np.sin(angles) ** 2))
    return np.median(distances)


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ["oracle", "explicit", "lissa"])
def test_small_batches_find_the_subspace(estimator):
    assert median_distance(estimator, 8, 0.01, 50_000) < 0.02


@pytest.mark.slow
def test_lissa_beats_inverting_a_sample_and_two_estimates_beat_one():
    found = [median_distance(name, 32, 0.0025, 20_000) for name in ("lissa", "naive++", "naive")]
    assert found == sorted(found)


def test_a_users_matrix_is_learned_and_its_features_export(command, matrix_path, tmp_path):
    options = "--data", matrix_path, "--workdir", tmp_path / "run"
    sizes = samples.overrides(STEPS=1500, TASKS=2, OUTER_RATE=0.05, EVAL_EPISODES=70, BATCH=16)
    sizes += ["-p", "npy_matrix.shares=None"]
    for binding, message in (
        ('ESTIMATOR="oracle"', "read by entry"),
        ("HIDDEN=(4,)", "no coordinates"),
        ("RANK=41", "only 40 x 70"),
    ):
        status, _, err = command("train", "matrix_lissa", *options, "-p", binding)
        assert (status, message in err) == (2, True)
    assert command("train", "matrix_lissa", *options, *sizes)[0] == 0
    assert command("export", tmp_path / "run", tmp_path / "model")[0] == 0
    phi, whole = distmeta.load(tmp_path / "model").features(), np.load(matrix_path)
    result = samples.result_of(tmp_path / "run")
    assert result["metrics"]["frob_norm"]["mean"] == pytest.approx(
        np.linalg.lstsq(phi, whole)[1].sum(), 1e-3
    )
    least = (np.linalg.svdvals(whole)[3:] ** 2).sum()
    assert result["baselines"]["pca"]["frob_norm"]["mean"] == pytest.approx(least, 1e-3)
    assert (
        result["metrics"]["subspace_distance"]["mean"]
        < 0.02
        < 0.8
        < result["baselines"]["random"]["subspace_distance"]["mean"]
    )
    out = "--out", tmp_path / "out.csv"
    assert command("predict", tmp_path / "model", "--support", matrix_path, *out)[0] == 2


def test_a_networks_first_features_are_orthonormal():
    task = WithResident((), distmeta.puddle_world(3, 5).resident("train"))
    weights = distmeta.subspace(hidden=(16, 16)).init(jax.random.key(0), task).params["features"]
    phi = features(weights, task.resident.states)
    np.testing.assert_allclose(phi.T @ phi / 25, np.eye(3), atol=1e-3)


@pytest.mark.slow
def test_a_networks_features_export(tmp_path):
    data, learner = distmeta.puddle_world(2, 4), distmeta.subspace(hidden=(9, 8), norm="sampled")
    run = distmeta.meta_train(toys.experiment(learner=learner, data=data, steps=1), tmp_path)
    model, truth = distmeta.load(tmp_path), data.resident("val")
    distance = np.mean(
        np.sin(subspace_angles(model.features(truth.states.points), truth.basis)) ** 2
    )
    assert run.result["metrics"]["subspace_distance"]["mean"] == pytest.approx(distance, 1e-3)
    with pytest.raises(InputError, match=r"points as \[states, 2\]"):
        model.features()
