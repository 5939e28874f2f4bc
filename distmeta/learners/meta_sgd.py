"""Meta-SGD (Li et al. 2017): MAML that also learns an inner rate for every weight."""

import optax
from flax import linen as nn

from distmeta.checks import checked
from distmeta.data.source import Episode
from distmeta.learner import Learner, Meta
from distmeta.learners.few_shot import FewShotProblem, Fit, Method, Observe
from distmeta.learners.inner_loop import ONE_STEP, InnerLoop, descend
from distmeta.learners.network import Network, as_network
from distmeta.models.forward import Pass
from distmeta.optimizers.inner import scale_by_rates


@checked
def meta_sgd(model: nn.Module | Network, inner: InnerLoop = ONE_STEP) -> Learner:
    """The rates start at the inner loop's, may turn negative, and are the same at every step."""

    def add_rates(meta: Meta, first_pass: Pass, task: Episode) -> Meta:
        rates = optax.tree.full_like(meta.params["model"], inner.first_rate)
        return Meta({**meta.params, "rates": rates})

    def fit(meta: Meta, problem: FewShotProblem, observe: Observe) -> Fit:
        optimizer = optax.chain(inner.at(1.0), scale_by_rates(lambda step: meta.params["rates"]))
        return descend(inner, problem, meta.params["model"], observe, optimizer=optimizer)

    return Method(
        name="meta_sgd",
        network=as_network(model),
        fit=fit,
        extend=add_rates,
        settings={"inner": inner},
        learned=["inner.rate"],
    ).learner()
