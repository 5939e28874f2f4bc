"""Almost no inner loop (Raghu et al. 2020): MAML in which only the head adapts."""

from distmeta.core.checks import checked
from distmeta.core.episode import Episode
from distmeta.core.errors import InputError
from distmeta.core.learner import Learner
from distmeta.core.meta import Meta
from distmeta.core.trees import by_path
from distmeta.learners.few_shot.inner_loop import ONE_STEP, Adaptation, InnerLoop, adapt
from distmeta.learners.few_shot.method import Method
from distmeta.learners.few_shot.problem import FewShotProblem, Fit, Observe
from distmeta.learners.supervised.network import Network, as_network
from distmeta.learners.supervised.roles import below
from distmeta.models.adapters import Module
from distmeta.models.model import Pass


@checked
def anil(model: Module | Network, inner: InnerLoop | Adaptation = ONE_STEP) -> Learner:
    """Computes a task's features once, and adapts the layer that `Network.head` names on them."""
    network = as_network(model)

    def check_head(meta: Meta, first_pass: Pass, task: Episode) -> Meta:
        network.check_head(first_pass.layers)
        if not below(frozenset(by_path(first_pass.params)), network.head_path or ()):
            raise InputError(f"anil adapts the layer {network.head!r}, which has no weights.")
        return meta

    def fit(meta: Meta, problem: FewShotProblem, observe: Observe) -> Fit:
        return adapt(inner, problem, problem.weights, observe)

    return Method(
        name="anil",
        network=network,
        fit=fit,
        extend=check_head,
        embeds=True,
        settings={"inner": inner},
    ).learner()
