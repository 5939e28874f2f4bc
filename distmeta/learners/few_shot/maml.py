"""Model-agnostic meta-learning (Finn, Abbeel and Levine 2017)."""

import dataclasses

from distmeta.core.checks import checked
from distmeta.core.learner import Learner
from distmeta.core.meta import Meta
from distmeta.learners.few_shot.inner_loop import ONE_STEP, Adaptation, InnerLoop, adapt
from distmeta.learners.few_shot.method import Method
from distmeta.learners.few_shot.problem import FewShotProblem, Fit, Observe
from distmeta.learners.supervised.network import Network, as_network
from distmeta.models.adapters import Module


@checked
def maml(model: Module | Network, inner: InnerLoop | Adaptation = ONE_STEP) -> Learner:
    """Learns initial weights from which the inner loop fits a new task, by the exact gradient."""
    return _adapting_all("maml", as_network(model), inner)


@checked
def fomaml(model: Module | Network, inner: InnerLoop = ONE_STEP) -> Learner:
    """First-order MAML: the meta-gradient is the query gradient at the adapted weights."""
    return _adapting_all(
        "fomaml", as_network(model), dataclasses.replace(inner, mode="first_order")
    )


def _adapting_all(name: str, network: Network, inner: InnerLoop | Adaptation) -> Learner:
    def fit(meta: Meta, problem: FewShotProblem, observe: Observe) -> Fit:
        return adapt(inner, problem, meta.params["model"], observe)

    return Method(name=name, network=network, fit=fit, settings={"inner": inner}).learner()
