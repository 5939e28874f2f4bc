"""Additions to optax that gin cannot express."""

from collections.abc import Sequence

import optax

from distmeta.checks import checked


@checked
def chain(transformations: Sequence[optax.GradientTransformation]) -> optax.GradientTransformation:
    """`optax.chain` of a list, since gin cannot bind positional arguments."""
    return optax.chain(*transformations)
