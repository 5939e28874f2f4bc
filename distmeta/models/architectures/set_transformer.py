"""A transformer over a support set and one query at a time."""

import jax
import jax.numpy as jnp
from flax import linen as nn

from distmeta.core.checks import Count, Natural, Rate
from distmeta.core.errors import InputError


class Block(nn.Module):
    """A pre-norm encoder block. Whatever the sets, they share their dropout masks."""

    features: int
    attention: int
    heads: int
    hidden: int
    dropout: float
    starts_as_identity: bool = False

    def setup(self) -> None:
        glorot = nn.initializers.glorot_uniform()
        last = nn.initializers.zeros if self.starts_as_identity else glorot
        self.norm_1, self.norm_2 = nn.LayerNorm(), nn.LayerNorm()
        self.query, self.key, self.value = (
            nn.Dense(self.attention, use_bias=False, kernel_init=glorot) for _ in range(3)
        )
        self.out = nn.Dense(self.features, use_bias=False, kernel_init=last)
        self.expand = nn.Dense(self.hidden, kernel_init=glorot)
        self.contract = nn.Dense(self.features, kernel_init=last)

    def __call__(self, sets: jax.Array, train: bool) -> jax.Array:
        """Transforms `[sets, members, features]`."""
        q, k, v = self._projected(sets)
        weights = jax.nn.softmax(jnp.einsum("sihc,sjhc->shij", q, k))
        weights *= self._mask(weights.shape[1:], train)
        heads = jnp.einsum("shij,sjhc->sihc", weights, v)
        return self._rest(sets, self.out(jax.lax.collapse(heads, 2)), train)

    def with_each(self, support: jax.Array, queries: jax.Array, train: bool) -> jax.Array:
        """The same as a call on `each_with(support, queries)`, with the support's work done once.

        A query only adds one term to each support member's softmax. So that member's output is a
        blend of its output within the support and of the query's value.
        """
        (q, k, v), (own_q, own_k, own_v) = self._projected(support), self._projected(queries)
        mask = self._mask((self.heads, len(support) + 1, len(support) + 1), train)
        out = self.out(jnp.zeros((0, self.attention)))  # This makes its kernel.
        kernel = self.out.variables["params"]["kernel"].reshape(self.heads, -1, out.shape[1])

        scores = jnp.einsum("ihc,jhc->hij", q, k)
        within = jnp.einsum("hij,jhc->hic", jax.nn.softmax(scores) * mask[:, :-1, :-1], v)
        odds = jnp.einsum("ihc,qhc->qhi", q, own_k) - jax.nn.logsumexp(scores, -1)
        share = jax.nn.sigmoid(odds)
        projected = jnp.einsum("qhc,hcd->qhd", own_v, kernel)
        members = jnp.einsum("qhi,hid->qid", 1 - share, within @ kernel)
        members += jnp.einsum("qhi,qhd->qid", share * mask[:, :-1, -1], projected)

        own_scores = jnp.einsum("qhc,jhc->qhj", own_q, k), (own_q * own_k).sum(-1, keepdims=True)
        weights = jax.nn.softmax(jnp.concatenate(own_scores, -1)) * mask[:, -1]
        heads = jnp.einsum("qhj,jhc->qhc", weights[..., :-1], v) + weights[..., -1:] * own_v
        attended = jnp.concatenate([members, self.out(jax.lax.collapse(heads, 1))[:, None]], 1)
        return self._rest(each_with(support, queries), attended, train)

    def _projected(self, x: jax.Array) -> tuple[jax.Array, ...]:
        z, shape = self.norm_1(x), (*x.shape[:-1], self.heads, -1)
        q, k, v = (layer(z).reshape(shape) for layer in (self.query, self.key, self.value))
        return q * q.shape[-1] ** -0.5, k, v

    def _rest(self, sets: jax.Array, attended: jax.Array, train: bool) -> jax.Array:
        x = sets + attended * self._mask(sets.shape[1:], train)
        hidden = nn.relu(self.expand(self.norm_2(x)))
        hidden *= self._mask(hidden.shape[1:], train)
        return x + self.contract(hidden) * self._mask(sets.shape[1:], train)

    def _mask(self, shape: tuple[int, ...], train: bool) -> jax.Array:
        if not (train and self.dropout):
            return jnp.ones(shape)
        keep = 1 - self.dropout
        return jax.random.bernoulli(self.make_rng("dropout"), keep, shape) / keep


class SetTransformer(nn.Module):
    """A transformer with no positions and no marker for the query, so order does not matter.

    Attributes:
      starts_as_identity: Each block adds nothing at first. Otherwise it adds random vectors that
        are larger than the embeddings.
    """

    attention: Count = 256
    heads: Count = 4
    hidden: Count = 256
    blocks: Natural = 1
    dropout: Rate = 0.1
    starts_as_identity: bool = False

    @nn.compact
    def __call__(self, support: jax.Array, queries: jax.Array, train: bool) -> jax.Array:
        """`[queries, support + 1, features]`: the support with each query after it, transformed."""
        if self.attention % self.heads or self.dropout >= 1:
            raise InputError(
                f"SetTransformer.heads ({self.heads}) must divide its attention "
                f"({self.attention}), and its dropout ({self.dropout}) must be below 1."
            )
        sizes = support.shape[1], self.attention, self.heads, self.hidden, self.dropout
        sets = each_with(support, queries)
        for i in range(self.blocks):
            block = Block(*sizes, self.starts_as_identity, name=f"block_{i}")
            sets = block(sets, train) if i else self.first(block, support, queries, train)
        return nn.LayerNorm(name="norm")(sets)

    def first(self, block: Block, support: jax.Array, queries: jax.Array, train: bool) -> jax.Array:
        return block.with_each(support, queries, train)


def each_with(support: jax.Array, queries: jax.Array) -> jax.Array:
    repeated = jnp.broadcast_to(support, (len(queries), *support.shape))
    return jnp.concatenate([repeated, queries[:, None]], 1)
