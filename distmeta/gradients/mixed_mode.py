"""The mixed-mode meta-gradient of Kemaev et al. (2025), arXiv 2505.00793."""

import os
from collections.abc import Callable

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params, primitives, subjaxprs

from distmeta.core.errors import InputError
from distmeta.core.trees import PyTree

Loss = Callable[[PyTree, PyTree], jax.Array]


def mixed_mode_grad(loss: Loss) -> Callable[[PyTree, PyTree], PyTree]:
    """`jax.grad` of `loss(params, inputs)`, made cheap to differentiate again in reverse mode.

    Second derivatives are symmetric, so the backward pass of a gradient is a forward-mode
    derivative of it. That recomputes the activations, and keeps only the loss's arguments and
    what it closes over.
    """

    def gradient_of(params: PyTree, inputs: PyTree) -> PyTree:
        pure, rest, program = closure_free(loss, params, inputs)

        @jax.custom_vjp
        def gradient(params: PyTree, rest: PyTree) -> PyTree:
            return jax.grad(pure)(params, rest)

        def forward(params: PyTree, rest: PyTree) -> tuple[PyTree, tuple[PyTree, PyTree]]:
            return jax.grad(pure)(params, rest), (params, rest)

        def backward(saved: tuple[PyTree, PyTree], cotangent: PyTree) -> tuple[PyTree, PyTree]:
            params, rest = saved
            if _has_custom_derivative(program):
                return jax.vjp(jax.grad(pure), params, rest)[1](cotangent)
            both = jax.jit(jax.grad(pure, argnums=(0, 1), allow_int=True))
            return jax.jvp(lambda params: both(params, rest), (params,), (cotangent,))[1]

        gradient.defvjp(forward, backward)
        return gradient(params, rest)

    return gradient_of


def closure_free(loss: Loss, params: PyTree, inputs: PyTree) -> tuple[Loss, PyTree, Jaxpr]:
    """The same loss, with the arrays that it closes over moved into its second argument.

    `jax.closure_convert` would leave whole numbers behind, such as a vectorised task's labels.
    """
    traced = jax.make_jaxpr(loss)(params, inputs)

    def pure(params: PyTree, rest: tuple[list, PyTree]) -> jax.Array:
        constants, inputs = rest
        return jax.core.eval_jaxpr(traced.jaxpr, constants, *jax.tree.leaves((params, inputs)))[0]

    if [x.shape for x in traced.out_avals] != [()]:
        raise InputError(f"The inner loss must return one number, but returns {traced.out_avals}.")
    return pure, (list(traced.consts), inputs), traced.jaxpr


def _has_custom_derivative(jaxpr: Jaxpr) -> bool:
    """A user's rule may have no forward mode, or be a surrogate, whose Hessian is not symmetric."""

    def is_custom(equation: JaxprEqn) -> bool:
        if equation.primitive is primitives.custom_jvp_call_p:  # JAX's own, as for ReLU, are true.
            (function,) = jaxprs_in_params(equation.params)
            return os.path.dirname(jax.__file__) + os.sep not in function.debug_info.func_src_info
        return equation.primitive is primitives.custom_vjp_call_p

    return any(map(is_custom, jaxpr.eqns)) or any(map(_has_custom_derivative, subjaxprs(jaxpr)))
