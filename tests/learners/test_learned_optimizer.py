"""The learner around an optimizer whose effect has a closed form."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import distmeta
from distmeta import Backprop, Curriculum, Fixed, Imitation, Meta, learned_optimizer
from distmeta.core.errors import DistmetaError
from distmeta.core.source import WithResident
from distmeta.learners.optimizers.tuned import sweep
from tests import samples, toys

KEY, TASK = jax.random.key(0), WithResident(jnp.int32(0), ())
# With a rate r, plain descent leads to x = 2 (1 - r)^t.
BOWL = (lambda key: 2.0, lambda x, key: x**2 / 2)


@dataclasses.dataclass(frozen=True)
class Descent(distmeta.OptimizerNetwork):
    """Its one weight is the rate, and its state adds up the step numbers that it was told."""

    rate: float = 0.1

    def init(self, key):
        return {"rate": jnp.float32(self.rate)}

    def start(self, params):
        return jnp.int32(0)

    def update(self, weights, state, seen):
        return optax.tree.scale(-weights["rate"], seen.gradient), state + seen.step


def windows(learner, count, objective="train", shared=None):
    meta, objective = learner.init(KEY, TASK), learner.objectives[objective]
    meta = meta if shared is None else meta._replace(shared=meta.shared._replace(**shared))
    carry, contribute = objective.init_carry(meta, TASK, KEY), jax.jit(objective.contribute)
    for step in range(count):
        gradient, outcome = contribute(meta, carry, TASK, jax.random.fold_in(KEY, step))
        carry = outcome.carry
        yield gradient["rate"], outcome.metrics, carry


def train(learner, workdir, **changes):
    settings = {"learner": learner, "data": distmeta.problem_data(), "tasks": 2, "steps": 4}
    return distmeta.meta_train(toys.experiment(**settings | changes), workdir)


@pytest.mark.parametrize("second_order", [False, True])
@pytest.mark.parametrize("meta_loss", ["mean", "last", "log"])
def test_the_gradient_of_each_window_and_the_state_between_them(meta_loss, second_order):
    learner = learned_optimizer(BOWL, Descent(), Backprop(3, second_order), 8, meta_loss=meta_loss)
    found = list(windows(learner, 4))
    for (gradient, metrics, _), start, count in zip(found, (0, 3, 6, 0), (3, 3, 2, 3), strict=True):
        t = np.arange(1, count + 1)
        x = 2 * 0.9 ** (start + t)
        slope = -t * x / 0.9 if second_order else -np.cumsum(x / 0.9)
        terms = {"mean": x * slope / 3, "last": (x * slope)[-1], "log": 2 * slope / x / 3}
        assert gradient == pytest.approx(terms[meta_loss].sum(), rel=1e-5)
        assert metrics["step_size"] == pytest.approx(0.1)
    assert found[0][1]["loss"] == pytest.approx(np.mean(2 * 0.81 ** np.arange(1, 4)))
    assert [carry.kept.state for *_, carry in found] == [0 + 1 + 2, sum(range(6)), 0, 0 + 1 + 2]


def test_a_networks_penalty_joins_the_loss():
    class Penalised(Descent):
        def penalty(self, weights, params, losses, key):
            return 5 * weights["rate"] + params[0] + losses[0]

    plain, penalised = (
        next(windows(learned_optimizer(BOWL, n()), 1))[0] for n in (Descent, Penalised)
    )
    assert penalised - plain == pytest.approx(5 - 2 - 1.8 * 2, rel=1e-4)


def test_lengths_are_log_uniform_or_follow_the_curriculum():
    learner = learned_optimizer(BOWL, Descent(), Backprop(1), steps=(10, 1000))
    start = jax.vmap(learner.objectives["train"].init_carry, (None, None, 0))
    ends = start(learner.init(KEY, TASK), TASK, jax.random.split(KEY, 4000)).end
    np.testing.assert_allclose(
        np.quantile(np.log10(ends), [0, 0.25, 0.5, 1]), [1, 1.5, 2, 3], atol=0.05
    )
    learner = learned_optimizer(BOWL, Descent(), Backprop(2), Curriculum((2, 6)))
    assert [c.age for *_, c in windows(learner, 4, shared={"stage": 1})] == [2, 4, 0, 2]


def test_the_curriculums_rules():
    curriculum = Curriculum((1, 2, 3), patience=3)
    meta, seen = Meta(0, jax.device_get(curriculum.start(0))), []
    script = [(5, 9), (6, 1), (4, 8), (7, 1), (0, 8.5), (0, 7), (0, 9), (0, 8), (0, 8), (0, 8)]
    for step, (at_2, at_3) in enumerate(script, 1):
        means = {"loss_at_1": 0, "loss_at_2": at_2, "loss_at_3": at_3}
        meta, stop = curriculum.after_validation(meta._replace(params=step), step, means)
        seen.append((int(meta.shared.stage), meta.params, stop))
    first = [(0, 1, False), (0, 2, False), (0, 3, False), (1, 3, False)]
    second = [(1, 5, False), (1, 6, False), (2, 6, False)]
    assert seen == [*first, *second, (2, 8, False), (2, 9, False), (2, 10, True)]
    assert Curriculum((20,)).measured(jnp.arange(30.0)) == {"loss_at_20": 19}


@pytest.mark.parametrize("span", [1, 2])
def test_imitation_scores_the_network_on_the_teachers_path(span):
    imitation = Imitation([Fixed("sgd", 0.25), Fixed("adam")], span=span)
    learner = learned_optimizer(
        (lambda key: jnp.full(3, 2.0), lambda x, key: x @ x / 2),
        Descent(),
        Backprop(2),
        4,
        imitation=imitation,
    )
    for i, (gradient, metrics, _) in enumerate(windows(learner, 2, "imitate_sgd")):
        x, gap = 2 * 0.75 ** (span * np.arange(2 * i, 2 * i + 2)), 0.1 - (1 - 0.75**span)
        assert (metrics["loss"], gradient) == pytest.approx((gap**2 * x @ x / 2, gap * x @ x), 1e-5)
    keys, steps = jax.random.split(KEY, 4000), jnp.arange(4000)
    shares = np.bincount(jax.vmap(learner.choose)(keys, steps)) / 4000
    np.testing.assert_allclose(shares, [0.7, 0.15, 0.15], atol=0.02)
    late = jax.vmap(Imitation(share=lambda step: step >= 1000).choose)(keys, steps)
    np.testing.assert_array_equal(late, steps >= 1000)


def test_evaluation_of_particles_parts_and_a_run_that_diverges():
    def scores(problem, rate, **options):
        learner = learned_optimizer(problem, Descent(rate), Backprop(1), 1, 6, **options)
        return learner.evaluate(learner.init(KEY, TASK), TASK, KEY)

    found = scores(distmeta.Sum({"a": BOWL, "b": (BOWL[0], lambda x, key: x**2)}), 0.1)
    a, b = 2 * 0.81 ** np.arange(7), 4 * 0.64 ** np.arange(7)
    np.testing.assert_allclose(
        [found[k] for k in ("loss_a", "loss_b", "loss")], [a, b, a + b], 1e-5
    )
    found = scores(BOWL, 6.0)
    assert (found["loss"].tolist(), found["diverged"]) == ([2, 50, 1250, *[3000] * 4], 1)
    assert scores(BOWL, 6.0, best_so_far=True)["loss"].tolist() == [2] * 7
    spread = (lambda key: jax.random.uniform(key, (), float, 1, 2), BOWL[1])
    found = scores(spread, 0.1, particles=500)
    np.testing.assert_allclose(found["loss"], 0.5 * 0.81 ** np.arange(7), rtol=0.03)


def test_the_last_loss_is_a_mean_over_16_minibatches():
    noise = (BOWL[0], lambda x, key: 0 * x + jax.random.normal(key))
    learner = learned_optimizer(noise, Descent(), Backprop(1), 2)
    evaluate = jax.vmap(learner.evaluate, (None, None, 0))
    losses = evaluate(learner.init(KEY, TASK), TASK, jax.random.split(KEY, 2000))["loss"]
    np.testing.assert_allclose(losses.std(0), [1, 1, 1 / 4], rtol=0.06)


def test_the_sweep_comes_within_a_sixth_of_each_best_rate():
    best = np.array([-4.7, -1.3, 0.45, 2.2])
    assert abs(sweep(lambda powers: abs(powers - best), 4) - best).max() <= 1 / 16


@pytest.mark.slow
def test_baselines_are_optaxs_tuned_on_validation_for_each_variant(tmp_path):
    def bowl(key, curvature):
        return BOWL[0], lambda x, key: curvature * x**2 / 2

    def steep(key, curvature):
        return bowl(key, 100 * curvature)

    learner = learned_optimizer(
        bowl,
        Descent(),
        Backprop(1),
        2,
        variants={"steep": steep},
        tricks=[lambda _: steep],
        longer=2,
        tuning_problems=2,
    )
    data = distmeta.problem_data(train=0.0, val=1.0, test=0.5)
    result = train(learner, tmp_path, data=data).result
    assert result["metrics"]["loss"]["mean"] == pytest.approx(0.95**4)
    assert result["variants"]["longer"]["metrics"]["loss"]["mean"] == pytest.approx(0.95**8)
    assert result["baselines"]["sgd"]["rate"]["mean"] == pytest.approx(1)
    assert result["variants"]["steep"]["baselines"]["sgd"]["rate"]["mean"] == pytest.approx(0.01)
    methods = {"sgd": optax.sgd, "momentum": lambda rate: optax.sgd(rate, 0.9)}
    for name, method in (methods | {"rmsprop": optax.rmsprop, "adam": optax.adam}).items():
        optimizer, x = method(result["baselines"][name]["rate"]["mean"]), jnp.float32(2)
        state = optimizer.init(x)
        for point in result["baselines_by_inner_step"][name]["loss"][1:]:
            update, state = optimizer.update(0.5 * x, state)
            x += update
            assert point["mean"] == pytest.approx(float(x) ** 2 / 4, rel=1e-3, abs=1e-6)


def test_tricks_wrap_training_and_one_diverging_problem_harms_no_other(tmp_path):
    def sometimes_steep(key, data):
        return BOWL[0], lambda x, _: jnp.where(jax.random.uniform(key) < 0.3, 1e9, 0.5) * x**2

    options = {"tricks": [lambda _: sometimes_steep], "longer": None, "tuning_problems": None}
    learner = learned_optimizer(BOWL, Descent(), Backprop(5), 10, **options)
    run = train(learner, tmp_path, tasks=8, steps=60, log_every=60, optimizer=optax.sgd(0.05))
    (line,) = samples.logged(tmp_path)
    assert (0.1 < line["diverged"] < 0.3, line["skipped_steps"]) == (True, 0)
    assert 0.7 < run.meta.params["rate"] < 1.1
    assert (run.result["baselines"], run.result["metrics"]["diverged"]["mean"]) == ({}, 0)


@pytest.mark.slow
def test_a_curriculum_with_imitation_resumes_across_its_stages(tmp_path):
    imitation = Imitation([Fixed("sgd", 0.5), Fixed("nesterov", 0.2)], share=0.5)
    options = {"imitation": imitation, "longer": None, "tuning_problems": None}
    learner = learned_optimizer(BOWL, Descent(), Backprop(2), Curriculum((2, 4, 6), 1), **options)
    settings = {"optimizer": optax.adam(0.1), "eval_every": 4, "steps": 400}
    unbroken = train(learner, tmp_path / "unbroken", **settings).result
    for steps in (4, 7, 12, 400, 400):
        resumed = train(learner, tmp_path / "resumed", **settings | {"steps": steps}).result
    assert resumed | {"train_seconds": 0} == unbroken | {"train_seconds": 0}
    state = samples.last_state(tmp_path / "resumed")
    counts = [state[f"optimizers.{name}.0.count"] for name in learner.objectives]
    assert (state["meta.shared.stage"] > 0, min(counts) > 0) == (True, True)
    assert 12 < sum(counts) == unbroken["last_step"] < 400


def test_a_run_whose_every_window_diverges_stops(tmp_path):
    below_zero = (BOWL[0], lambda x, key: x**2 - 10)
    learner = learned_optimizer(below_zero, Descent(), Backprop(2), 4, meta_loss="log")
    with pytest.raises(DistmetaError, match="Every task diverged"):
        train(learner, tmp_path)


def test_a_curriculum_is_scored_as_its_baselines_are():
    noisy = (BOWL[0], lambda x, key: x**2 + jax.random.normal(key))
    learners = [
        learned_optimizer(noisy, Descent(), Backprop(2), steps, eval_steps=4)
        for steps in (4, Curriculum((4, 8)))
    ]
    plain, staged = (x.evaluate(x.init(KEY, TASK), TASK, KEY) for x in learners)
    toys.assert_close({name: staged[name] for name in plain}, plain)
    assert "loss_at_8" in staged


@pytest.mark.parametrize(
    ("test", "message"),
    [
        (distmeta.Labelled([[0.0], [1.0]], [0, 2]), "labels from 0 to 2"),
        (distmeta.Labelled([[0.0], [np.nan]], [0, 1]), "Example 1 of the test data is not finite"),
    ],
)
def test_the_test_split_is_checked_before_training(test, message, tmp_path):
    good = distmeta.Labelled(np.eye(2, 1), np.arange(2))
    learner = learned_optimizer(distmeta.Classifier(classes=2), Descent())
    with pytest.raises(distmeta.InputError, match=message):
        train(learner, tmp_path / "run", data=distmeta.problem_data(good, good, test))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("eval_steps", "peak"), [(8, 1), (2, 0.5)])
def test_the_late_loss_under_a_schedule(eval_steps, peak):
    learner = learned_optimizer(
        BOWL, Descent(), Backprop(8, True), 8, eval_steps, meta_loss="late", schedule=True
    )

    def late(rate):
        x = 2 * np.cumprod(1 - peak * rate * (1 + np.cos(np.pi * np.arange(8) / 8)) / 2)
        return np.log(np.mean(x[-2:] ** 2 / 2))

    gradient, _, _ = next(windows(learner, 1))
    assert gradient == pytest.approx((late(0.1001) - late(0.0999)) / 2e-4, 1e-3)


def test_under_a_cap_a_window_that_diverges_counts_against_the_rate():
    def slope(cap):
        # One sign of the noise descends, and the other goes uphill until it overflows.
        estimator = distmeta.FullES(sigma=0.3)
        learner = learned_optimizer(BOWL, Descent(0.0), estimator, 2000, loss_cap=cap)
        found = [(g, metrics["diverged"]) for g, metrics, _ in windows(learner, 200)]
        return np.mean([g * diverged for g, diverged in found])

    # The losses differ by the cap, 1.5 x 2, and the noise's mean size is sigma x sqrt(2 / pi).
    assert slope(1.5) == pytest.approx(-3 * np.sqrt(2 / np.pi) / 0.6, 0.2)
    assert slope(None) == 0


@pytest.mark.slow
def test_under_a_schedule_every_contender_has_its_rate_tuned(tmp_path):
    learner = learned_optimizer(
        BOWL, Descent(), Backprop(2), 2, schedule=True, longer=2, tuning_problems=1
    )
    result = train(learner, tmp_path, steps=2, eval_episodes=2).result
    for test in (result, result["variants"]["longer"]):
        assert set(test["baselines"]) == {"adamw", "muon", "untrained"}
        # From a rate of 0.1, only one of 1 reaches the bottom in so few steps.
        assert test["baselines"]["untrained"]["rate"]["mean"] == 1
        assert test["metrics"]["loss"]["mean"] < 0.05  # From 2.
    rate = result["baselines"]["adamw"]["rate"]["mean"]
    adamw, x = optax.adamw(lambda step: rate / (1 + step), b2=0.95), jnp.float32(2)
    state = adamw.init(x)
    for _ in range(2):
        update, state = adamw.update(x, state, x)
        x += update
    assert result["baselines"]["adamw"]["loss"]["mean"] == pytest.approx(float(x) ** 2 / 2, 1e-2)
