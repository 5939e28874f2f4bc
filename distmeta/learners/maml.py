"""Model-agnostic meta-learning (Finn, Abbeel and Levine 2017)."""

import dataclasses

from flax import linen as nn

from distmeta.checks import checked
from distmeta.learner import Learner, Meta
from distmeta.learners.few_shot import FewShotProblem, Fit, Method, Observe
from distmeta.learners.inner_loop import ONE_STEP, Adaptation, InnerLoop, adapt
from distmeta.learners.network import Network, as_network


@checked
def maml(model: nn.Module | Network, inner: InnerLoop | Adaptation = ONE_STEP) -> Learner:
    """Learns initial weights from which the inner loop fits a new task, by the exact gradient."""
    return _adapting_all("maml", as_network(model), inner)


@checked
def fomaml(model: nn.Module | Network, inner: InnerLoop = ONE_STEP) -> Learner:
    """First-order MAML: the meta-gradient is the query gradient at the adapted weights."""
    return _adapting_all(
        "fomaml", as_network(model), dataclasses.replace(inner, mode="first_order")
    )


def _adapting_all(name: str, network: Network, inner: InnerLoop | Adaptation) -> Learner:
    def fit(meta: Meta, problem: FewShotProblem, observe: Observe) -> Fit:
        return adapt(inner, problem, meta.params["model"], observe)

    return Method(name=name, network=network, fit=fit, settings={"inner": inner}).learner()
