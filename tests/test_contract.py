"""What every learner must satisfy. Add a new learner to `CASES`."""

import tempfile
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import linen as nn

import distmeta
from distmeta import InnerLoop, Network
from distmeta.core.named_arrays import named_arrays, unflatten
from distmeta.runtime.plan import make_plan
from distmeta.runtime.step import lower_steps
from tests import samples, toys

pytestmark = pytest.mark.slow


class WithDropout(nn.Module):
    outputs: int = 1

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, epsilon=0.1)(nn.tanh(nn.Dense(4)(x)))
        return nn.Dense(self.outputs, name="head")(
            nn.Dropout(0.2, deterministic=not train)(nn.tanh(x))
        )


LABELS = np.arange(20).repeat(4)
CLASSES = distmeta.from_arrays(
    np.random.default_rng(0).normal(size=(80, 3)), LABELS, distmeta.Sampling(3, 2, 2)
)
NET, INNER = WithDropout(), InnerLoop(steps=2)
AVERAGING = Network(WithDropout(3), running_statistics=True)
ADAM = InnerLoop(steps=2, batch_size=3, optimizer=optax.adam(0.01, eps=1e-3))


def case(learner, **changes):
    return {"learner": learner, "optimizer": optax.sgd(0.01, 0.9), **changes}


def optimizer_case(problem, network, estimator, steps=4, **options):
    learner = distmeta.learned_optimizer(problem, network, estimator, steps, **options)
    return case(learner, data=GLYPHS, optimizer=optax.sgd(1e-3, 0.9))


GLYPHS = distmeta.glyphs(image_size=4, examples=30)
MLP = distmeta.Classifier((3,), batch=4, deviation=0.5)
LSTM, BACKPROP = distmeta.LSTM((3, 2), log_sign=2.0), distmeta.Backprop(2)
TRICKS = [distmeta.RandomScaling, distmeta.ConvexCompanion]
SUM = distmeta.Sum({"net": MLP, "bowl": distmeta.Quadratic(2, 2)})

_FOLDER = tempfile.TemporaryDirectory()
GRAPH = distmeta.graph(samples.write_graph(Path(_FOLDER.name)), positives=2, negatives=3)
MATRIX = distmeta.synthetic_matrix(2, 6, 5, [2, 1.5, 0.2], distmeta.Draws(3, 4, 5))
RULE = distmeta.UnsupervisedRule(outputs=3, hidden=2, signal=2, readout=1, rate=0.01)

AS_SHIPPED = "maml", "protonet", "mnist_pes"  # These also run with optimisations on.
CASES = {
    "metatne": case(
        distmeta.metatne(distmeta.SetTransformer(4, 2, 3), features=4, decay=1.0, decay_every=2),
        data=GRAPH,
        tasks={"train": 5, "structure": 11},
        optimizer=optax.sgd(1e-3, 0.9),
    ),
    "graph_ridge": case(
        distmeta.graph_ridge(), data=distmeta.graph(_FOLDER.name, 2, 3, spectrum=8)
    ),
    "lissa": case(distmeta.subspace(norm="running"), data=MATRIX),
    "explicit weights with a network": case(
        distmeta.subspace("explicit", hidden=(4,)), data=distmeta.puddle_world(2, bins=3)
    ),
    "unsupervised rule": case(
        distmeta.unsupervised_rule(
            RULE,
            (),
            6,
            distmeta.Backprop(2),
            4,
            probe_every=2,
            shots=3,
            mixture=distmeta.GaussianMixture(2, 2, 5),
        ),
        data=distmeta.problem_data(),
        optimizer=optax.sgd(0.1, 0.9),
    ),
    "quadratic_lstm": optimizer_case(distmeta.Quadratic(3, 2), LSTM, distmeta.Backprop(2, True)),
    "mnist_lstm and multi_loss_lstm": optimizer_case(SUM, LSTM, BACKPROP, steps=(2, 7)),
    "mnist_rnnprop": optimizer_case(MLP, distmeta.RNNprop((2,)), BACKPROP, tricks=TRICKS),
    "mnist_curriculum": optimizer_case(
        MLP, LSTM, BACKPROP, distmeta.Curriculum((4, 6)), imitation=distmeta.Imitation(share=0.5)
    ),
    "mnist_pes": optimizer_case(MLP, distmeta.SmallFC(step_scale=0.1), distmeta.PES(2, 0.1)),
    "mnist_celo": optimizer_case(
        MLP, distmeta.Celo2(0.1), distmeta.NoiseReuseES(2, 0.1), (4, 7), loss_cap=1.5, schedule=True
    ),
    "rastrigin_swarm": optimizer_case(
        distmeta.Rastrigin(2), distmeta.Swarm((3,), 0.01), distmeta.PES(2, 0.1), particles=3
    ),
    "maml": case(distmeta.maml(NET, INNER)),
    "fomaml": case(distmeta.fomaml(NET, INNER)),
    "anil": case(distmeta.anil(NET, INNER)),
    "meta_sgd": case(distmeta.meta_sgd(NET), optimizer=optax.sgd(1e-4)),
    "maml_plus_plus": case(distmeta.maml_plus_plus(NET, INNER, 4, 4), optimizer=optax.sgd(1e-4)),
    "reptile": case(distmeta.reptile(NET, ADAM)),
    "imaml": case(distmeta.imaml(NET, INNER, strength=20.0, cg_steps=2)),
    "protonet": case(distmeta.protonet(AVERAGING), data=CLASSES),
    "r2d2": case(distmeta.r2d2(NET)),
    "anil with offsets": case(distmeta.anil(Network(NET, task_offset=True), INNER)),
    "proto_maml": case(distmeta.proto_maml(NET), data=CLASSES),
    "finetune": case(distmeta.finetune(AVERAGING), data=CLASSES),
    "two objectives": {
        "learner": toys.two_objectives(),
        "data": toys.vectors(),
        "tasks": {"train": 5, "side": 2},
    },
}


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(each, id=name, marks=[pytest.mark.optimised] * (name in AS_SHIPPED))
        for name, each in CASES.items()
    ],
)
def test_stopping_changes_no_bit_and_topology_only_rounding(case):
    plan = make_plan(toys.experiment(**case, chunk=1), jax.devices()[:1])
    steps = lower_steps(plan).compile()

    def run(start, *ends, seed=0):
        # The only randomness of these is in their tasks.
        state, block = (
            plan.placed(start),
            plan.block(seed * (case["learner"].prediction.kind in ("subspace", "graph"))),
        )
        for end in ends:
            state, tallies = steps(state, block, np.uint32(seed), np.int32(end))
        return plan.portable(state), jax.device_get(tallies)

    first = plan.portable(plan.initial_state())
    expected = run(first, 3, 6)
    assert expected[0].skipped == 0
    moved = jax.tree.map(lambda a, b: (a != b).any(), first.meta.params, expected[0].meta.params)
    assert all(jax.tree.leaves(moved))
    assert not np.allclose(
        *(jax.tree.leaves(s.meta)[0] for s, _ in (expected, run(first, 6, seed=1))), 0, 0
    )

    saved = named_arrays(run(first, 1, 2, 3)[0])
    halfway = unflatten(saved, plan.abstract_portable())
    jax.tree.map(np.testing.assert_array_equal, run(halfway, 6), expected)

    # Three rows of two devices, each with two vectorised slots, the last of which is padding.
    spread = toys.experiment(**case, devices_per_task=2)
    toys.assert_close(toys.take_steps(spread, [6], devices=6, start=halfway), expected, 1e-4)


def test_five_pes_slots_move_from_two_devices_to_three():
    experiment = toys.experiment(**CASES["mnist_pes"])
    halfway, _ = toys.take_steps(experiment, [3], devices=2)
    slots = halfway.carries["train"]
    assert (sorted(set(slots.age)), slots.kept.noise["decays"][slots.age > 0].all()) == (
        [0, 2],
        True,
    )
    moved, stayed = (toys.take_steps(experiment, [8], count, halfway) for count in (3, 2))
    toys.assert_close(moved, stayed, 1e-4)


@pytest.mark.optimised
@pytest.mark.parametrize("name", ["reptile", "two objectives", "metatne", "lissa"])
def test_a_resumed_run_has_the_same_bits(name, tmp_path):
    case = CASES[name]
    unbroken = distmeta.meta_train(toys.experiment(**case), tmp_path / "unbroken").result
    distmeta.meta_train(toys.experiment(**case, steps=4), tmp_path / "resumed")
    resumed = distmeta.meta_train(toys.experiment(**case), tmp_path / "resumed").result
    assert resumed | {"train_seconds": 0} == unbroken | {"train_seconds": 0}
    assert samples.logged(tmp_path / "resumed", "val") == samples.logged(
        tmp_path / "unbroken", "val"
    )
