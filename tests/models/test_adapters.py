"""Any model's meta-gradient and features, against plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import distmeta
from distmeta import InnerLoop, InputError, Meta, Network
from distmeta.core.trees import by_path
from tests.learners import tasks
from tests.learners.tasks import KEY, contribution, first_meta, gradient
from tests.models import zoo
from tests.models.zoo import Made, body, head
from tests.toys import assert_close

TASK, INNER = tasks.vectors(), InnerLoop(0.3, 2)


def entropy(logits, y):
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def textbook(apply, first, moves=lambda path: True, penalty=lambda weights, x: 0):
    """MAML's meta-gradient for `INNER`, with batch norm on whatever `apply` is given."""

    def loss(weights, x, y):
        return entropy(apply(weights, x), y) + penalty(weights, x)

    def outer(weights):
        for _ in range(2):
            weights = jax.tree.map_with_path(
                lambda path, w, g: w - 0.3 * g * moves(jax.tree_util.keystr(path)),
                weights,
                jax.grad(loss)(weights, *TASK[:2]),
            )
        return loss(weights, *TASK[2:4])

    return jax.jit(jax.grad(outer))(first)


def linen_apply(module):
    variables = jax.jit(module.init)(KEY, TASK.support_x)
    return lambda params, x: module.apply(variables | {"params": params}, x, mutable="batch_stats")[
        0
    ]


def assert_same_gradient(found, expected):
    found, expected = (
        np.concatenate(jax.tree.map(np.ravel, jax.tree.leaves(x))) for x in (found, expected)
    )
    assert abs(expected).max() > 1e-3
    assert_close(found, expected, 1e-4)


def checked(learner):
    learner.check(TASK)
    return learner, first_meta(learner, TASK)


@pytest.mark.slow
@pytest.mark.parametrize("module", zoo.LINEN.values(), ids=zoo.LINEN)
def test_a_linen_model_has_the_meta_gradient_of_plain_jax(module):
    learner, meta = checked(distmeta.maml(Network(module, transductive=True), INNER))
    expected = textbook(linen_apply(module), meta.params["model"])
    assert_same_gradient(gradient(learner, meta, TASK), expected)


@pytest.mark.slow
@pytest.mark.parametrize("make", zoo.NNX.values(), ids=zoo.NNX)
def test_an_nnx_model_has_the_meta_gradient_of_plain_jax_and_is_left_alone(make):
    module = make(nnx.Rngs(0))
    graph, params, rest = nnx.split(module, nnx.Param, ...)
    learner, meta = checked(distmeta.maml(Network(module, transductive=True), INNER))
    expected = textbook(lambda w, x: nnx.merge(graph, w, rest, copy=True)(x), params)
    assert_same_gradient(gradient(learner, meta, TASK), expected)
    assert nnx.graphdef(module) == nnx.graphdef(nnx.merge(graph, params, rest))


def prototype_logits(features):
    support, queries = features(TASK.support_x), features(TASK.query_x)
    return -np.square(queries[:, None] - support.reshape(3, 2, -1).mean(1)).sum(2)


def predictions(learner, meta, queries=TASK.query_x):
    return learner.predict(learner.adapt(meta, *TASK[:2]), queries)


def layer(params, x):
    return x @ params["kernel"] + params["bias"]


def as_functions():
    def init(key, x):
        return jax.jit(zoo.InSetup().init)(key, x)["params"]

    def features(params, x):
        return jnp.tanh(layer(params["body"], x))

    return init, lambda params, x: layer(params["head"], features(params, x)), features


WITH_HEADS = zoo.HEADS | {
    "NNX": zoo.Plain(nnx.Rngs(0)),
    "NNX through the bridge": nnx.bridge.to_linen(zoo.Plain),
    "functions": as_functions(),
}


@pytest.mark.parametrize("model", WITH_HEADS.values(), ids=WITH_HEADS)
def test_features_are_the_heads_input_however_it_is_wrapped(model):
    learner, meta = checked(distmeta.protonet(model))
    weights = meta.params["model"]
    assert not {"head", "skip"} & weights.keys()
    expected = prototype_logits(lambda x: np.tanh(layer(weights["body"], x)))
    assert_close(predictions(learner, meta), expected, 1e-4)
    assert gradient(learner, meta, TASK)["model"]["body"]["kernel"].any()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["weight norm", "a skip past it", "a subclass of Dense", "NNX", "functions"]
)
def test_anil_adapts_a_head_within_its_wrapper(name):
    learner, meta = checked(distmeta.anil(WITH_HEADS[name], INNER))
    apply = linen_apply(zoo.HEADS.get(name, zoo.InSetup()))
    expected = textbook(apply, meta.params["model"], lambda path: path.startswith("['head']"))
    assert_same_gradient(gradient(learner, meta, TASK), expected)


def test_functions_may_have_any_pytree_as_weights_and_ask_for_a_key_and_the_mode():
    def init(key):
        return [(jax.random.normal(key, shape), jnp.zeros(shape[1])) for shape in ((4, 5), (5, 3))]

    def apply(params, rng, x, *, train=False):
        (w, b), (v, c) = params
        return (jnp.tanh(x @ w + b) @ v + c) * (1 + train * jax.random.uniform(rng))

    learner, meta = checked(distmeta.maml(Network((init, apply), adapted=["1"]), INNER))
    evaluate = jax.jit(jax.grad(lambda p: learner.evaluate(Meta(p), TASK, KEY)["loss"][0]))
    expected = jax.grad(lambda w: entropy(apply(w, KEY, TASK.query_x), TASK.query_y))
    assert_same_gradient(evaluate(meta.params), expected(meta.params["model"]))
    first, second = learner.adapt(meta, *TASK[:2]).weights
    assert (first[0] == meta.params["model"][0][0]).all()
    assert second[1].all()
    losses = [
        contribution(learner, meta, TASK, jax.random.key(i))[1].metrics["loss"] for i in (0, 1)
    ]
    assert losses[0] != losses[1]


def test_init_gets_the_flags_that_it_asks_for_as_haiku_needs():
    def init(rng, x, is_training):
        return jnp.ones((x.shape[1], 3)), {"calls": jnp.zeros(())} if is_training else {}

    def apply(params, state, rng, x, is_training):
        return x @ params, {"calls": state["calls"] + is_training}

    learner, task = distmeta.maml((init, apply)), tasks.vectors()
    outcome = contribution(learner, first_meta(learner, task), task)[1]
    assert outcome.statistics[1] == {"state": {"calls": 1}}


def test_nnx_batch_norm_and_dropout_follow_the_protocol():
    learner, meta = checked(distmeta.protonet(zoo.Normed(nnx.Rngs(0), rate=0.5)))
    support = layer(meta.params["model"]["body"], TASK.support_x)

    def features(x):
        hidden = layer(meta.params["model"]["body"], x)
        return np.tanh((hidden - support.mean(0)) / np.sqrt(support.var(0) + 0.1))

    assert_close(predictions(learner, meta), prototype_logits(features), 1e-4)
    losses = [
        contribution(learner, meta, TASK, jax.random.key(i))[1].metrics["loss"] for i in (0, 1)
    ]
    assert losses[0] != losses[1]


class Jitter(nn.Module):
    @nn.compact
    def __call__(self, carry, _):
        return carry, jax.random.normal(self.make_rng("noise"))


def noise_at_each_step(self, x):
    steps = nn.scan(Jitter, split_rngs={"noise": True, "params": False}, length=3)
    return 0 * head(x) + steps()((), None)[1]


def noise_if_offered(self, x):
    noise = jax.random.normal(self.make_rng("noise"), (3,)) if self.has_rng("noise") else 0
    return 0 * head(x) + noise


def test_any_stream_is_served_and_one_that_is_only_asked_after_is_off_in_evaluation():
    def outputs(function, key):
        network = Network(Made(function))
        return network.run(network.init(KEY, TASK.query_x).params, TASK.query_x, key)[0]

    assert len(set(outputs(noise_at_each_step, None).tolist())) == 3
    assert (
        outputs(noise_at_each_step, KEY) != outputs(noise_at_each_step, jax.random.key(1))
    ).all()
    assert outputs(noise_if_offered, KEY).all()
    assert not outputs(noise_if_offered, None).any()


def penalised(self, x):
    self.sow("losses", "activity", jnp.square(features := body(x)).sum(1))
    self.sow("intermediates", "features", features)
    return head(features)


class Penalised(zoo.Plain):
    def __call__(self, x):
        self.cost = distmeta.Penalty(jnp.square(features := jnp.tanh(self.body(x))).sum(1).mean())
        return self.head(features)


@pytest.mark.parametrize("make", [distmeta.maml, distmeta.anil])
@pytest.mark.parametrize("model", [Made(penalised), Penalised(nnx.Rngs(0))], ids=type)
def test_a_penalty_counts_in_both_loops(make, model):
    def penalty(weights, x):
        return jnp.square(jnp.tanh(layer(weights["body"], x))).sum(1).mean()

    learner, meta = checked(make(model, INNER))
    moves = (lambda path: "head" in path) if make is distmeta.anil else (lambda path: True)
    expected = textbook(linen_apply(zoo.InSetup()), meta.params["model"], moves, penalty)
    assert_same_gradient(gradient(learner, meta, TASK), expected)


class Stateful(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        calls = self.variable("counts", "calls", jnp.zeros, (), jnp.int32)
        calls.value += train
        normed = nn.SpectralNorm(nn.Dense(4, name="first"), error_on_non_matrix=False)
        return zoo.random_features(self, nn.BatchNorm()(normed(x, update_stats=train)))


@pytest.mark.parametrize("name", ["maml", "anil", "protonet", "reptile", "maml_plus_plus"])
def test_a_models_state_moves_once_an_outer_step_and_its_constants_never(name):
    learner, meta = checked(getattr(distmeta, name)(Stateful()))
    objective = learner.objectives["train"]

    def step(shared, _):
        outcome = objective.contribute(Meta(meta.params, shared), (), TASK, KEY)[1]
        return objective.update_shared(shared, outcome.statistics), None

    state = jax.jit(lambda: jax.lax.scan(step, meta.shared, length=50)[0])().model
    (sigma,) = (x for path, x in by_path(state).items() if path[-1] == "sigma")
    assert_close(sigma, np.linalg.norm(meta.params["model"]["first"]["kernel"], 2), 1e-3)
    assert state["counts"]["calls"] == 50
    jax.tree.map(np.testing.assert_array_equal, state["constants"], meta.shared.model["constants"])


def test_a_users_own_method_leaves_alone_what_must_not_adapt():
    def fit(meta, problem, observe):
        weights, (x, y, _) = meta.params["model"], problem.support
        for _ in range(2):
            slope = jax.grad(lambda w: entropy(problem.apply(w, x), y))(weights)
            weights = optax.tree.add_scale(weights, -0.3, slope)
        return distmeta.Fit(weights)

    network = Network(zoo.InSetup(), adapted=["head"])
    learner, meta = checked(distmeta.Method(name="mine", network=network, fit=fit).learner())
    expected = textbook(linen_apply(network.module), meta.params["model"], lambda x: "head" in x)
    assert_same_gradient(gradient(learner, meta, TASK), expected)


def test_the_inner_loop_carries_only_the_weights_that_adapt():
    learner = distmeta.maml(Network(zoo.InSetup(), adapted=["head"]), InnerLoop(0.1, 20))
    program = jax.make_jaxpr(tasks.loss_of(learner, TASK))(first_meta(learner, TASK).params)
    (loop,) = (each for each in program.eqns if each.primitive.name == "scan")
    assert [x.aval.shape for x in loop.outvars] == [(3,), (5, 3)]


def sowing(collection, value):
    return Made(lambda self, x: (self.sow(collection, "aux_loss", value(x)), head(body(x)))[1])


def twice(self, x):
    layer = nn.Dense(4, name="head")
    return layer(layer(nn.Dense(4)(x)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: distmeta.maml(sowing("intermediates", jnp.sum)), "nothing would add to the loss"),
        (lambda: distmeta.maml(sowing("losses", jnp.square)), "Sum it over its other axes"),
        (
            lambda: distmeta.maml(Made(penalised), lambda w, f, loss, x, y: (f(w, x), w)[1]),
            "Use an InnerLoop",
        ),
        (lambda: distmeta.maml(Made(lambda self, x: (head(x), x))), r"Network\(model, loss="),
        (lambda: distmeta.protonet(Made(twice)), "call that once"),
        (lambda: distmeta.protonet(as_functions()[:2]), r"\(init, apply, features\)"),
        (lambda: distmeta.maml(zoo.InSetup), "Call it"),
        (lambda: distmeta.maml((as_functions()[0], lambda w, x, scale: x)), "cannot fill"),
        (lambda: Network(as_functions(), fine_tune_from="head"), "List the layers in FROZEN"),
        (
            lambda: distmeta.maml(
                (lambda key: jnp.ones((4, 3), complex), lambda w, x: (x @ w).real)
            ),
            "is complex",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_the_remedy(make, message):
    with pytest.raises(InputError, match=message):
        contribution(*checked(make()), TASK)
