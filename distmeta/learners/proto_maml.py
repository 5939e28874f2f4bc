"""Proto-MAML (Triantafillou et al. 2020)."""

import functools

from flax import linen as nn

from distmeta.checks import checked
from distmeta.learner import Learner, Meta
from distmeta.learners.few_shot import FewShotProblem, Fit, Method, Observe
from distmeta.learners.heads import nearest_prototype, run_with_head
from distmeta.learners.inner_loop import ONE_STEP, Adaptation, InnerLoop, adapt
from distmeta.learners.network import Network, as_network


@checked
def proto_maml(model: nn.Module | Network, inner: InnerLoop | Adaptation = ONE_STEP) -> Learner:
    """MAML whose head starts, for each task, as a prototypical network's.

    The meta-gradient flows through the prototypes too, in first-order mode as well.
    """
    network = as_network(model)

    def fit(meta: Meta, problem: FewShotProblem, observe: Observe) -> Fit:
        assert problem.ways is not None
        body, task = meta.params["model"], problem.task
        features = network.run(body, task.support_x, problem.dropout_key(0), headless=True)
        head = nearest_prototype(features, task.support_y, problem.ways)
        return adapt(inner, problem, (body, head), observe)

    return Method(
        name="proto_maml",
        network=network,
        fit=fit,
        apply=functools.partial(run_with_head, network),
        own_head=True,
        regresses=False,
        settings={"inner": inner},
    ).learner()
