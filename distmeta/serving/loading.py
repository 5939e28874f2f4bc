"""Opens a run directory or an export as the kind of model that it holds."""

from typing import Any

import jax
from etils import epath

from distmeta.core.episode_shapes import blank_episode
from distmeta.core.errors import InputError
from distmeta.core.experiment import check_learner
from distmeta.core.learner import Learner
from distmeta.core.named_arrays import unflatten
from distmeta.data.record import saved_format
from distmeta.models.pretrained.backbone import Backbone
from distmeta.serving.features import RuleModel, SubspaceModel
from distmeta.serving.predictor import Predictor
from distmeta.serving.ranking import GraphModel
from distmeta.storage import stored

_KINDS: dict[str, Any] = {"graph": GraphModel, "subspace": SubspaceModel, "rule": RuleModel}


def load(
    path: epath.PathLike, learner: Learner | None = None
) -> Predictor | GraphModel | SubspaceModel | RuleModel:
    """Opens an export, or a run directory's best checkpoint.

    Args:
      learner: Needed for a few-shot run that was started from Python, which has no config.
    """
    found = stored.read(path)
    if found.kind == "optimizer":
        raise InputError(
            f"{found.path} holds a learned optimizer, which labels nothing. Open it with "
            "distmeta.load_optimizer."
        )
    if found.kind in _KINDS:
        return _KINDS[found.kind].of(found)
    backbone = backbone_of(found)
    if learner is None:
        if not (found.path / stored.CONFIG).exists():
            raise InputError(
                f"{found.path} was trained from Python, and holds no config. Open it with "
                "distmeta.load(path, learner)."
            )
        from distmeta.config.portable import learner_of

        learner = learner_of(found.path / stored.CONFIG, backbone.name if backbone else None)
    if not (learner.prediction.adapt and found.record["episode"]):
        raise InputError(f"The learner of {found.path} does not label new inputs.")
    if learner.protocol == "transductive":
        raise InputError("Give a learner with transductive=False, so that queries stay apart.")
    episode = blank_episode(found.record)
    like = jax.eval_shape(lambda key: learner.init(key, episode), jax.random.key(0))
    meta = jax.device_put(unflatten(found.arrays, like, "meta."))
    check_learner(found.record, learner, meta)
    by_content = found.record.get("class_order") == "content"
    return Predictor(learner, meta, saved_format(found.record), episode, backbone, by_content)


def backbone_of(found: stored.Stored) -> Backbone | None:
    """The pretrained backbone that the model was trained with, if any."""
    format = found.record["preprocessing"] or {}
    if not format.get("backbone"):
        return None
    is_export = (found.path / stored.MANIFEST).exists()
    name = str(found.path / stored.BACKBONE) if is_export else format["backbone"]
    backbone = Backbone(name, image_size=format["decoding"]["size"], as_plain=True)
    if backbone.format.backbone_sha256 != format["backbone_sha256"]:
        raise InputError(f"The backbone {name} is not the one that the model was trained with.")
    return backbone
