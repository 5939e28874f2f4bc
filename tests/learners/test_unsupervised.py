import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import expit

import distmeta
from distmeta import Backprop, GaussianMixture, InputError, Labelled, UnsupervisedRule
from distmeta.core.source import WithResident
from distmeta.learners.representations.unsupervised import probes, tasks
from distmeta.learners.representations.unsupervised.base import Layer, new_network
from tests import samples

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
RULE = UnsupervisedRule(outputs=3, hidden=4, signal=2, readout=2, rate=0.1, merge_gain=10.0)


def weights_of(rule):
    first = jax.jit(rule.init)(KEY, new_network(KEY, [2, 3]), jnp.ones((2, 2)))["params"]
    return jax.tree.map(lambda w: w + 0.3 * RNG.normal(size=w.shape), jax.device_get(first))


def standard(x, axis, epsilon):
    return (x - x.mean(axis)) / np.sqrt(x.var(axis) + epsilon)


def linear(layer, x):
    return x @ layer["kernel"] + layer["bias"]


def convolved(layers, number, x, axis, rectified=True):
    layer, x = layers[f"Convolution_{number}"], x.swapaxes(0, axis)
    taps = layer["taps"]["kernel"].reshape(-1, x.shape[2], len(layer["bias"]))
    y = np.zeros((*x.shape[:2], taps.shape[2]))
    for place, tap in np.ndindex(len(x), len(taps)):
        if 0 <= (read := place + tap - len(taps) // 2) < len(x):
            y[place] += x[read] @ taps[tap]
    y = y.swapaxes(0, axis)
    return (
        np.maximum(standard(y, (0, 1), 1e-3) + layer["bias"], 0) if rectified else y + layer["bias"]
    )


def hidden_states(weights, network, xs, zs):
    top, own, states = weights["top"], weights["state"], []
    a = convolved(top, 0, xs[-1][..., None], 0).swapaxes(1, 2)
    a = convolved(top, 2, convolved(top, 1, a, 0), 0).swapaxes(1, 2)
    d = convolved(top, 5, convolved(top, 4, convolved(top, 3, a, 0), 0), 0, rectified=False)
    for i in reversed(range(len(xs))):
        count, units = xs[i].shape
        incoming = network[i - 1].forward if i else network[0].forward.T
        outgoing = network[i].forward.T if i < len(network) else incoming
        statistics = np.hstack(
            [
                np.c_[
                    abs(w).mean(0),
                    ((w**2).mean(0) + 1e-6) ** 0.5,
                    w.mean(0),
                    (w.var(0) + 1e-8) ** 0.5,
                ]
                for w in (incoming, outgoing)
            ]
        )
        statistics /= np.sqrt((statistics**2).mean() + 1e-6)
        by_unit = np.c_[statistics, network[i - 1].bias if i else np.zeros(units)]
        angles = np.tile(np.linspace(0, 4 * np.pi, units), (count, 1))
        seen = np.dstack([xs[i], zs[i], np.sin(angles), np.cos(angles), d])
        a = np.dstack([np.tile(by_unit, (count, 1, 1)), standard(seen, (0, 1), 1e-3) + own["bias"]])
        for first in (0, 3):
            a = convolved(own, first, a, 0)
            a = a + convolved(own, first + 2, convolved(own, first + 1, a, 1), 1)
        states.insert(0, a)
        if i:
            d = network[i - 1].backward @ (d * expit(zs[i])[..., None] + linear(weights["down"], a))
            d /= np.sqrt((d**2).mean(2, keepdims=True) + 1e-6)
    return states


def direction(weights, w, xs, states):
    lo, up = (
        np.split(linear(weights[k], h), n, 2)
        for k, h, n in zip(("lower", "upper"), states, (7, 8), strict=True)
    )
    (x_lo, x_up), count = (standard(x, 0, 1e-6) for x in xs), len(xs[0])

    def low_rank(a, b):
        return np.einsum("bir,bjr->ij", a, b) / (2 * count)

    def symmetric(a, b):
        m = (low_rank(a, b) + low_rank(b, a)) / np.sqrt(2)
        return (m - np.diag(np.diag(m))) / np.sqrt(len(m))

    def capped(p):
        return p / np.sqrt(1 + (p**2).mean(0))

    w = w / np.sqrt((w**2).mean(0) + 1e-6)
    g, z = np.sqrt(1 + w**2) - 1, w @ x_up.T @ x_up / (count * np.sqrt(w.shape[1]))
    planes = [w, w * abs(w), z / np.sqrt((z**2).mean() + 1e-8), -x_lo.T @ x_up / count]
    planes += [factor * low_rank(lo[i], up[i]) for i, factor in enumerate((1, np.exp(-(w**2)), w))]
    planes += [w @ symmetric(*up[3:5]), w @ low_rank(up[5], up[5]) / np.sqrt(w.shape[1])]
    planes += [symmetric(*lo[3:5]) @ w, (g @ symmetric(*up[6:])) * np.sign(w)]
    planes += [(symmetric(*lo[5:]) @ g) * np.sign(w)]
    first, *rest = 10 * weights["merge"]
    delta = (first + sum(a * capped(p) for a, p in zip(rest, planes, strict=True))) / 12
    return capped((delta - w * max((delta * w).mean(), 0)) / np.sqrt(12)) - w / 7


@pytest.mark.slow
@pytest.mark.parametrize(("widths", "own_backward"), [((7, 3), True), ((4, 6, 5, 3), False)])
def test_a_step_of_the_rule_against_its_equations_at_any_depth_and_width(widths, own_backward):
    rule = RULE.clone(own_backward=own_backward)
    weights, x = weights_of(rule), RNG.normal(size=(6, widths[0]))
    network = jax.tree.map(lambda w: 10 * np.float64(w), new_network(KEY, widths))
    xs, zs = [x], [x]
    for layer in network:
        zs.append(standard(xs[-1] @ layer.forward, 0, 1e-6) + layer.bias)
        xs.append(np.maximum(zs[-1], 0))
    states = hidden_states(weights["signals"], network, xs, zs)
    for i, found in enumerate(jax.jit(rule.apply)({"params": weights}, network, x)):
        old, around = network[i], (xs[i : i + 2], states[i : i + 2])
        forward = backward = direction(weights["forward"], old.forward, *around)
        if own_backward:
            backward = direction(weights["backward"], old.backward, *around)
        else:
            np.testing.assert_allclose(found[1] - found[0], 0.9 * (old[1] - old[0]), atol=1e-6)
        bias = linear(weights["bias"], states[i + 1]).mean(0)[:, 0]
        bias += max(-bias.mean(), 0)
        changes = Layer(forward, backward, bias / np.sqrt(0.5 + (bias**2).mean()))
        for new, before, change in zip(found, old, changes, strict=True):
            np.testing.assert_allclose(new, 0.9 * before - 0.1 * change, atol=2e-5)


def test_with_nothing_merged_columns_only_grow_along_themselves():
    weights, network = weights_of(RULE), new_network(KEY, [5, 3])
    weights["forward"]["merge"] *= 0
    (new,), w = (
        jax.jit(RULE.apply)({"params": weights}, network, RNG.normal(size=(4, 5))),
        network[0][0],
    )
    np.testing.assert_allclose(
        new.forward, 0.9 * w + 0.1 * w / np.sqrt((w**2).mean(0) + 1e-6) / 7, 1e-5
    )


def test_the_meta_objective():
    features = RNG.normal(size=(2, 3, 4, 5)) + np.eye(3, 5)[:, None]
    (a, b), y = (
        np.c_[features.reshape(24, 5), np.ones(24)].reshape(2, 12, 6),
        np.eye(3).repeat(4, 0),
    )
    y = (y - 1 / 3) / np.sqrt(2 / 3)
    w = np.linalg.solve(a.T @ a + 0.1 * np.diag([1, 1, 1, 1, 1, 0]), a.T @ y)
    cosines = ((b @ w) * y).sum(1) / np.linalg.norm(b @ w, axis=1)
    found = probes.by_ridge(features)
    assert found["loss"] == pytest.approx(
        2 - 2 * cosines.mean() + 0.1 * (w[:5] ** 2).sum() / 12, 1e-5
    )
    assert found["accuracy"] == pytest.approx(((b @ w).argmax(1) == y.argmax(1)).mean())


@pytest.mark.slow
def test_the_meta_gradient_matches_finite_differences_and_labels_never_reach_the_network():
    with jax.enable_x64():
        learner = distmeta.unsupervised_rule(RULE, (), 5, Backprop(2), 10, shots=2, image_classes=2)
        x, objective = RNG.normal(size=(32, 4)), learner.objectives["train"]
        meta, contribute = distmeta.Meta(weights_of(RULE)), jax.jit(objective.contribute)

        def take(params, y):
            task = WithResident(0, Labelled(x, y))
            return contribute(
                distmeta.Meta(params), objective.init_carry(meta, task, KEY), task, KEY
            )

        y, way = np.arange(32) % 2, jax.tree.map(lambda w: RNG.normal(size=w.shape), meta.params)
        (gradient, outcome), (_, relabelled) = (
            take(meta.params, y),
            take(meta.params, np.arange(32) // 2 % 2),
        )
        up, down = (
            take(optax.tree.add_scale(meta.params, h, way), y)[1].metrics for h in (1e-7, -1e-7)
        )
        assert optax.tree.vdot(gradient, way) == pytest.approx(
            float(up["loss"] - down["loss"]) / 2e-7, 1e-5
        )
        jax.tree.map(np.testing.assert_array_equal, outcome.carry, relabelled.carry)
        assert outcome.metrics["loss"] != relabelled.metrics["loss"]


def test_images_are_permuted_alike_and_probes_use_other_ones():
    x, y = (
        1000.0 * np.arange(80)[:, None] + np.arange(6),
        RNG.permuted(np.tile(np.arange(20) % 2, (4, 1)), axis=1).ravel(),
    )
    task = tasks.images(KEY, Labelled(x, y), classes=2)
    unlabelled, labelled = np.int64(task.unlabelled(KEY, 500)), np.int64(task.labelled(KEY, 4))
    (order,) = np.unique(np.vstack([unlabelled, labelled.reshape(-1, 6)]) % 1000, axis=0)
    assert sorted(order) == [*range(6)] != list(order)
    rows = labelled[..., 0] // 1000
    assert (set(unlabelled[:, 0] // 1000), len(np.unique(rows))) == ({*range(40)}, 16)
    assert (rows // 20 == [[[2]], [[3]]]).all()
    assert (y[rows] == [[0], [1]]).all()


def test_each_task_has_an_alphabet_of_its_own_whose_characters_differ():
    first, second = (distmeta.Alphabets(4, 8)(jax.random.key(seed)) for seed in range(2))
    fitted, scored = np.array(first.labelled(KEY, 50))

    def accuracy(centres):
        distances = ((scored[:, :, None] - centres) ** 2).sum(-1)
        return np.mean(distances.argmin(-1) == np.arange(4)[:, None])

    assert accuracy(fitted.mean(1)) > 0.7 > 0.5 > accuracy(second.labelled(KEY, 50)[0].mean(1))


@pytest.mark.slow
def test_a_slot_trains_each_other_network_on_its_own_tasks():
    other = distmeta.Trainee(distmeta.Alphabets(2, 3), (4,))
    mixture, task = GaussianMixture(2, 2, 5), WithResident(0, ())
    learner = distmeta.unsupervised_rule(
        RULE, (), 5, Backprop(1), 10, mixture=mixture, others=[other]
    )
    meta, objective = distmeta.Meta(weights_of(RULE)), learner.objectives["train"]
    carry = objective.init_carry(meta, task, KEY)
    outcome = jax.jit(lambda: objective.contribute(meta, carry, task, KEY)[1])()
    assert [layer.forward.shape[0] for layer in outcome.carry.kept] == [5, 9, 4]
    for old, new in zip(carry.kept, outcome.carry.kept, strict=True):
        assert (new.forward != old.forward).all()


def test_a_mixture_lies_in_its_latent_dimensions_under_noise():
    task = GaussianMixture(3, 2, 10, spread=0.3, noise=0.4)(KEY)
    x = np.array(task.labelled(KEY, 4000))
    within = np.linalg.eigvalsh(np.cov((x - x.mean(2, keepdims=True)).reshape(-1, 10).T))
    np.testing.assert_allclose(within, [0.16] * 8 + [0.25] * 2, atol=0.012)
    np.testing.assert_allclose(task.unlabelled(KEY, 20_000).mean(0), x.mean((0, 1, 2)), atol=0.03)


@pytest.mark.slow
def test_a_rule_is_tested_on_other_data_and_trains_a_network_from_its_export(command, tmp_path):
    run, options = (
        tmp_path / "run",
        samples.overrides(STEPS=2, TASKS=1, EVAL_EPISODES=2, **samples.TINY_RULE),
    )
    assert command("train", "mixture_unsupervised", *options, "--workdir", run)[0] == 0
    result = samples.result_of(run)
    assert result["baselines"].keys() == {"initial_network", "untrained_rule", "pca"}
    first = pytest.approx(result["baselines"]["initial_network"]["loss"], 1e-4)
    assert result["by_inner_step"]["loss"][0] == first
    assert result["baselines_by_inner_step"]["untrained_rule"]["loss"][0] == first
    assert result["gains"]["untrained_rule"]["loss"]["mean"] != 0
    assert command("report", run, "--out", tmp_path / "report.html")[0] == 0

    status, _, err = command("eval", run, "data/glyphs.gin", "-p", "glyphs.examples=50")
    assert (status, "needs 2 images of each of 10 classes" in err) == (2, True)
    status, out, _ = command("eval", run, "data/glyphs.gin", "-p", "IMAGE_SIZE=3", "--json")
    assert (status, json.loads(out)["data"]) == (0, "glyphs")

    assert command("export", run, tmp_path / "model")[0] == 0
    x = RNG.integers(256, size=(50, 2, 3), dtype=np.uint8)
    embed = distmeta.load(tmp_path / "model").fit(x, widths=(4,))
    assert (embed(x).shape, embed(x).std(0).min() > 0.2) == ((50, 2), True)
    np.testing.assert_allclose(embed(x[:1] / 255), embed(x)[:1], atol=1e-5)
    with pytest.raises(InputError, match="takes 6 values an example"):
        embed(x[:, 0])
