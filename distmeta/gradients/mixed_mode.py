"""The mixed-mode meta-gradient of Kemaev et al. (2025), arXiv 2505.00793."""

from collections.abc import Callable

import jax

from distmeta.learner import PyTree

Loss = Callable[[PyTree, PyTree], jax.Array]


def mixed_mode_grad(loss: Loss) -> Callable[[PyTree, PyTree], PyTree]:
    """`jax.grad` of `loss(params, inputs)`, made cheap to differentiate again in reverse mode.

    Second derivatives are symmetric, so the backward pass of a gradient is a forward-mode
    derivative of it. That recomputes the activations and keeps only the two arguments.
    """

    @jax.custom_vjp
    def gradient(params: PyTree, inputs: PyTree) -> PyTree:
        return jax.grad(loss)(params, inputs)

    def forward(params: PyTree, inputs: PyTree) -> tuple[PyTree, tuple[PyTree, PyTree]]:
        return jax.grad(loss)(params, inputs), (params, inputs)

    def backward(saved: tuple[PyTree, PyTree], cotangent: PyTree) -> tuple[PyTree, PyTree]:
        params, inputs = saved
        both = jax.jit(jax.grad(loss, argnums=(0, 1), allow_int=True))
        if "custom_vjp_call" in str(both.trace(params, inputs).jaxpr):
            # Such a function has no forward-mode derivative.
            return jax.vjp(jax.grad(loss), params, inputs)[1](cotangent)
        return jax.jvp(lambda params: both(params, inputs), (params,), (cotangent,))[1]

    gradient.defvjp(forward, backward)
    return gradient
