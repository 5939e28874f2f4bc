"""Models of the kinds that trouble meta-learning libraries. Each maps [n, 4] to three logits."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx


class Made(nn.Module):
    """A module from a function `(self, x) -> outputs`."""

    function: Callable

    @nn.compact
    def __call__(self, x):
        return self.function(self, x)


def body(x):
    return nn.tanh(nn.Dense(5, name="body")(x))


def head(x):
    return nn.Dense(3, name="head")(x)


def tied(self, x):
    layer = nn.Dense(4)
    return head(layer(nn.tanh(layer(x))))


def tied_to_the_embedding(self, x):
    table = nn.Embed(3, 4)
    return table.attend(nn.tanh(table((x > 0).sum(1) % 3) + x))


def unused_layer(self, x):
    nn.Dense(2, name="spare")(x)
    return head(body(x))


def temperature(self, x):
    return nn.log_softmax(head(body(x)) * jnp.exp(self.param("warmth", nn.initializers.zeros, ())))


def random_features(self, x):
    fixed = self.variable("constants", "w", lambda: jax.random.normal(self.make_rng(), (4, 6)))
    order = self.variable("constants", "order", lambda: jnp.array([2**30 + 1, 0, 1, 2, 3, 4]))
    return head(body(jnp.cos(x @ fixed.value)[:, order.value % 6]))


class Residual(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.tanh(nn.Dense(4)(x)), None


class NormedResidual(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.tanh(nn.BatchNorm(False, epsilon=0.1)(nn.Dense(4)(x))), None


def scanned(block):
    axes = {"params": 0, "batch_stats": 0}
    layers = nn.scan(block, variable_axes=axes, split_rngs={"params": True}, length=2)
    return lambda self, x: head(layers()(x, None)[0])


def ensemble(self, x):
    members = nn.vmap(
        nn.Dense,
        in_axes=None,
        axis_size=2,
        variable_axes={"params": 0},
        split_rngs={"params": True},
    )
    return head(nn.tanh(members(5)(x)).mean(0))


def partitioned(self, x):
    init = nn.with_partitioning(nn.initializers.lecun_normal(), (None, None))
    return head(nn.tanh(nn.Dense(5, kernel_init=init)(x)))


def straight_through(self, x):
    @jax.custom_vjp
    def halved_slope(x):
        return x

    halved_slope.defvjp(lambda x: (x, None), lambda _, g: (g / 2,))
    return head(halved_slope(body(x)))


def surrogate(self, x):
    rounded = jax.custom_jvp(lambda x: jnp.round(x))
    rounded.defjvp(lambda x, tangent: (jnp.round(*x), *tangent))
    return head(rounded(2 * body(x)))


def both_ways(self, x):
    cells = nn.RNN(nn.GRUCell(2)), nn.RNN(nn.GRUCell(2))
    return head(nn.Bidirectional(*cells)(x[..., None]).mean(1))


class CosineHead(nn.Dense):
    @nn.compact
    def __call__(self, x):
        return 3 * super().__call__(x / jnp.linalg.norm(x, axis=1, keepdims=True))


class InSetup(nn.Module):
    def setup(self):
        self.body, self.head = nn.Dense(5), nn.Dense(3)

    def __call__(self, x):
        return self.head(inputs=nn.tanh(self.body(x)))


def spectral(layer):
    return lambda x: nn.SpectralNorm(layer)(x, update_stats=False)


# In these, a layer called "head" reads `tanh(body(x))`.
HEADS = {
    "weight norm": Made(lambda self, x: nn.WeightNorm(nn.Dense(3, name="head"))(body(x))),
    "spectral norm": Made(lambda self, x: spectral(nn.Dense(3, name="head"))(body(x))),
    "a temperature and a softmax after it": Made(temperature),
    "a skip past it": Made(lambda self, x: head(body(x)) + nn.Dense(3, name="skip")(x)),
    "rematerialised": Made(lambda self, x: nn.remat(nn.Dense)(3, name="head")(body(x))),
    "within a rematerialised model": nn.remat(InSetup)(),
    "a subclass of Dense": Made(lambda self, x: CosineHead(3, name="head")(body(x))),
    "made in setup": InSetup(),
}
LINEN = HEADS | {
    "one layer used twice": Made(tied),
    "outputs tied to an embedding": Made(tied_to_the_embedding),
    "a layer that nothing reads": Made(unused_layer),
    "constant buffers": Made(random_features),
    "a scan over layers": Made(scanned(Residual)),
    "batch norm in a scan": Made(scanned(NormedResidual)),
    "a vectorised ensemble": Made(ensemble),
    "a jitted layer": Made(lambda self, x: head(nn.tanh(nn.jit(nn.Dense)(5)(x)))),
    "partitioned weights": Made(partitioned),
    "a custom gradient": Made(straight_through),
    "a surrogate derivative": Made(surrogate),
    "a bidirectional GRU": Made(both_ways),
    "a transposed convolution": Made(
        lambda self, x: head(nn.tanh(nn.ConvTranspose(2, (3,), (2,))(x[..., None])).mean(1))
    ),
    "group norm and PReLU": Made(lambda self, x: head(nn.PReLU()(nn.GroupNorm(1)(body(x))))),
    "a complex spectrum": Made(lambda self, x: head(abs(jnp.fft.rfft(body(x))))),
}


class Plain(nnx.Module):
    def __init__(self, rngs):
        self.body, self.head = nnx.Linear(4, 5, rngs=rngs), nnx.Linear(5, 3, rngs=rngs)

    def __call__(self, x):
        return self.head(jnp.tanh(self.body(x)))


class Normed(Plain):
    def __init__(self, rngs, rate=0.0):
        super().__init__(rngs)
        self.norm, self.drop = (
            nnx.BatchNorm(5, epsilon=0.1, rngs=rngs),
            nnx.Dropout(rate, rngs=rngs),
        )

    def __call__(self, x):
        return self.head(self.drop(jnp.tanh(self.norm(self.body(x)))))


class Stacked(nnx.Module):
    def __init__(self, rngs):
        self.blocks = nnx.vmap(lambda key: nnx.Linear(4, 4, rngs=nnx.Rngs(key)))(
            jax.random.split(rngs(), 2)
        )
        self.head = nnx.Linear(4, 3, rngs=rngs)

    def __call__(self, x):
        step = nnx.scan(
            lambda x, block: jnp.tanh(block(x)), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry
        )
        return self.head(step(x, self.blocks))


class Shared(nnx.Module):
    def __init__(self, rngs):
        self.first = self.second = nnx.Linear(4, 4, rngs=rngs)
        self.head, self.offset = nnx.Linear(4, 3, rngs=rngs), jnp.arange(4.0)

    def __call__(self, x):
        return self.head(self.second(jnp.tanh(self.first(x + self.offset))))


class Convolving(nnx.Module):
    def __init__(self, rngs):
        self.conv, self.head = nnx.Conv(1, 2, (3, 3), rngs=rngs), nnx.Linear(2, 3, rngs=rngs)

    def __call__(self, x):
        x = nnx.max_pool(self.conv(x.reshape(-1, 2, 2, 1)), (2, 2), (2, 2))
        return nnx.remat(lambda head, x: head(x))(self.head, x[:, 0, 0])


def sequential(rngs):
    return nnx.Sequential(
        nnx.LoRALinear(4, 5, lora_rank=2, rngs=rngs), jnp.tanh, nnx.Linear(5, 3, rngs=rngs)
    )


NNX = {
    "plain": Plain,
    "batch norm": Normed,
    "a scan over layers": Stacked,
    "a shared layer and a bare array": Shared,
    "a convolution and a rematerialised head": Convolving,
    "a sequence with LoRA": sequential,
}
