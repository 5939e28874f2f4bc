"""Proto-MAML (Triantafillou et al. 2020)."""

from distmeta.core.checks import checked
from distmeta.core.learner import Learner
from distmeta.core.meta import Meta
from distmeta.learners.few_shot.heads import WithHead, nearest_prototype
from distmeta.learners.few_shot.inner_loop import ONE_STEP, Adaptation, InnerLoop, adapt
from distmeta.learners.few_shot.method import Method
from distmeta.learners.few_shot.problem import FewShotProblem, Fit, Observe
from distmeta.learners.supervised.network import Network, as_network
from distmeta.models.adapters import Module


@checked
def proto_maml(model: Module | Network, inner: InnerLoop | Adaptation = ONE_STEP) -> Learner:
    """MAML whose head starts, for each task, as a prototypical network's.

    The meta-gradient flows through the prototypes too, in first-order mode as well.
    """

    def fit(meta: Meta, problem: FewShotProblem, observe: Observe) -> Fit:
        assert problem.ways is not None
        features = problem.features(problem.weights)
        head = nearest_prototype(features, problem.support.y, problem.ways)
        return adapt(inner, problem, WithHead(problem.weights, head), observe)

    return Method(
        name="proto_maml",
        network=as_network(model),
        fit=fit,
        own_head=True,
        regresses=False,
        settings={"inner": inner},
    ).learner()
