"""Meta-SGD (Li et al. 2017): MAML that also learns an inner rate for every weight."""

import optax

from distmeta.core.checks import checked
from distmeta.core.episode import Episode
from distmeta.core.learner import Learner
from distmeta.core.meta import Meta
from distmeta.learners.few_shot.inner_loop import ONE_STEP, InnerLoop, descend
from distmeta.learners.few_shot.method import Method
from distmeta.learners.few_shot.problem import FewShotProblem, Fit, Observe
from distmeta.learners.supervised.network import Network, as_network
from distmeta.models.adapters import Module
from distmeta.models.model import Pass
from distmeta.optimizers.inner import scale_by_rates


@checked
def meta_sgd(model: Module | Network, inner: InnerLoop = ONE_STEP) -> Learner:
    """The rates start at the inner loop's, may turn negative, and are the same at every step."""

    def add_rates(meta: Meta, first_pass: Pass, task: Episode) -> Meta:
        rates = optax.tree.full_like(meta.params["model"], inner.first_rate)
        return Meta({**meta.params, "rates": rates})

    def fit(meta: Meta, problem: FewShotProblem, observe: Observe) -> Fit:
        rates = problem.moving(meta.params["rates"])
        optimizer = optax.chain(inner.at(1.0), scale_by_rates(lambda step: rates))
        return descend(inner, problem, meta.params["model"], observe, optimizer=optimizer)

    return Method(
        name="meta_sgd",
        network=as_network(model),
        fit=fit,
        extend=add_rates,
        settings={"inner": inner},
        learned=["inner.rate"],
    ).learner()
