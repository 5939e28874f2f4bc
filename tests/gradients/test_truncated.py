"""The estimators on x <- 0.9 x + theta with the loss (x - 1)^2, where all is known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from distmeta import PES, Backprop, FullES, InputError, Meta, NoiseReuseES, TruncatedES
from distmeta.gradients.truncated import Advanced, Lifecycle, truncated

META = Meta(jnp.float32(0.3))


def unroll(theta, x, window):
    def step(x, active):
        x = jnp.where(active, 0.9 * x + theta, x)
        return x, jnp.where(active, (x - 1) ** 2, 0)

    x, losses = jax.lax.scan(step, x, window.active)
    return losses.sum(), Advanced(x, {"loss": losses.sum()}, jnp.bool(False))


def linear(length, **changes):
    episodes = Lifecycle(
        lambda task, key: jnp.float32(0), unroll, lambda meta, key: length, length, length, abs
    )
    return episodes._replace(**changes)


def exact(length, window):
    """The gradient when it is cut every `window` steps."""
    x = slope = total = 0
    for t in range(length):
        x, slope = 0.9 * x + 0.3, 0.9 * slope * (t % window > 0) + 1
        total += 2 * (x - 1) * slope
    return total


def take(objective, slots, steps):
    """The gradients, metrics and carries of each outer step, as `[steps, slots]`."""

    def one(slot, key):
        def step(carry, key):
            gradient, outcome = objective.contribute(META, carry, slot, key)
            return outcome.carry, (gradient, outcome.metrics, outcome.carry)

        first, *keys = jax.random.split(key, steps + 1)
        return jax.lax.scan(step, objective.init_carry(META, slot, first), jnp.stack(keys))[1]

    keys = jax.random.split(jax.random.key(0), len(slots))
    return jax.device_get(jax.jit(jax.vmap(one, out_axes=1))(jnp.array(slots), keys))


def test_the_known_answers():
    assert (exact(20, 20), exact(20, 5)) == pytest.approx((261.4, 93.3), abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("length", [20, 18])
@pytest.mark.parametrize(
    ("estimator", "windows", "cut"),
    [
        (Backprop(5), 4, 5),
        (TruncatedES(5), 4, 5),
        (PES(5), 4, 20),
        (NoiseReuseES(5), 4, 20),
        (FullES(), 1, 20),
    ],
    ids=["backprop", "truncated ES", "PES", "reused noise", "full ES"],
)
def test_the_mean_estimate_over_each_of_two_episodes(estimator, windows, cut, length):
    gradients, *_ = take(truncated(linear(length), estimator), np.zeros(200_000, int), 2 * windows)
    by_episode = gradients.reshape(2, windows, -1).sum(1).mean(1, dtype=float)
    np.testing.assert_allclose(by_episode, exact(length, cut), rtol=0.01)


def test_reused_noise_lasts_for_one_episode():
    *_, carries = take(truncated(linear(15), NoiseReuseES(5)), [0], 5)
    first, second, blank, *later = carries.kept.noise[:, 0]
    assert (first, blank, later[0]) == (second, 0, later[1])
    assert 0 != first != later[0] != 0


def test_episodes_are_staggered_for_good():
    *_, carries = take(truncated(linear(25), Backprop(5)), range(5), 12)
    assert [sorted(ages) for ages in carries.age[4:]] == [[0, 5, 10, 15, 20]] * 8
    assert len(np.unique(carries.episode[:, 0], axis=0)) == 3


@pytest.mark.parametrize("estimator", [Backprop(5), PES(5)], ids=["backprop", "PES"])
def test_a_diverged_episode_is_replaced_counted_and_left_out(estimator):
    def explosive(theta, x, window):
        return unroll(theta * jnp.where(window.steps[0] == 10, jnp.inf, 1), x, window)

    gradients, metrics, carries = take(truncated(linear(25, unroll=explosive), estimator), [0], 6)
    assert metrics["diverged"].ravel().tolist() == [0, 0, 1] * 2
    assert (gradients == 0).ravel().tolist() == [0, 0, 1] * 2
    assert carries.age.ravel().tolist() == [5, 10, 0] * 2
    assert all(np.isfinite(x).all() for x in jax.tree.leaves((gradients, metrics, carries)))


def test_an_episode_that_starts_out_broken_is_never_kept_as_it_is():
    episodes = linear(25)
    broken = episodes._replace(begin=lambda *at: episodes.begin(*at) * jnp.nan)
    gradients, metrics, carries = take(truncated(broken, Backprop(5)), [0], 2)
    assert (metrics["diverged"].all(), gradients.any()) == (True, False)
    assert np.isfinite(carries.kept).all()


def test_a_window_must_fit_the_shortest_episode():
    with pytest.raises(InputError, match="window of 6 steps is longer than an episode of 5"):
        truncated(linear(20, shortest=5), PES(6))
