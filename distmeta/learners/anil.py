"""Almost no inner loop (Raghu et al. 2020): MAML in which only the head adapts."""

import functools
import operator

from flax import linen as nn

from distmeta.checks import checked
from distmeta.data.source import Episode
from distmeta.errors import InputError
from distmeta.learner import Learner, Meta
from distmeta.learners.few_shot import FewShotProblem, Fit, Method, Observe
from distmeta.learners.inner_loop import ONE_STEP, Adaptation, InnerLoop, adapt
from distmeta.learners.network import Network, as_network
from distmeta.models.forward import Pass


@checked
def anil(model: nn.Module | Network, inner: InnerLoop | Adaptation = ONE_STEP) -> Learner:
    """Computes a task's features once, and adapts the layer that `Network.head` names on them."""
    network = as_network(model)

    def head_of(meta: Meta) -> dict:
        return functools.reduce(operator.getitem, network.head_path, meta.params["model"])

    def check_head(meta: Meta, first_pass: Pass, task: Episode) -> Meta:
        network.check_head(first_pass)
        try:
            head_of(meta)
        except KeyError:
            raise InputError(
                f"anil adapts the layer {network.head!r}, which has no weights."
            ) from None
        return meta

    def fit(meta: Meta, problem: FewShotProblem, observe: Observe) -> Fit:
        return adapt(inner, problem, head_of(meta), observe)

    return Method(
        name="anil",
        network=network,
        fit=fit,
        extend=check_head,
        embeds=True,
        settings={"inner": inner},
    ).learner()
