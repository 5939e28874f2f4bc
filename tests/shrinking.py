"""Cuts any shipped recipe down to a few steps on made-up data."""

from tests import backbones, samples
from tests.samples import overrides

SHORT = overrides(STEPS=2, TASKS=1, EVAL_EPISODES=2)
IMAGES = ("omniglot", "cifar", "mini", "mixture", "tfds", "folder")
_MADE_UP = ("gp", "sinusoid", "quadratic", "multi", "rastrigin", "synthetic", "puddle")
_OPTIMIZERS = ("mnist", "quadratic", "multi", "rastrigin")
_OWN_DATA = {
    "gp": ["-p", "tnp.depth=1"],
    "table": overrides(TASK_COLUMN="device", TARGET_COLUMN="load"),
    "signal": overrides(FILTERS=2),
}


def shrinking(recipe, request, data=True, filters=True):
    """Options to add to the recipe. `filters` is false if its model has been replaced."""
    kind, options = recipe.partition("_")[0], list(SHORT)
    if "unsupervised" in recipe:
        return options + overrides(**samples.TINY_RULE)
    if data and kind not in _MADE_UP:
        options += ["--data", str(request.getfixturevalue(f"{kind}_path"))]
    if kind in _OPTIMIZERS and not recipe.endswith("lissa"):
        steps = {"Curriculum.lengths": (2, 4)} if "curriculum" in recipe else {"INNER_STEPS": 4}
        return options + overrides(**steps, **samples.BRIEFLY)
    if "metatne" in recipe:
        return options + overrides(EDGES=8)
    if kind not in IMAGES:
        return options + _OWN_DATA.get(kind, [])
    options += overrides(WAYS=2, TRAIN_WAYS=2, SHOTS=1, QUERIES=1, TRAIN_SHOTS=2, TRAIN_QUERIES=1)
    if recipe == "folder_pretrained":
        folder = request.getfixturevalue("tmp_path_factory").mktemp("backbone")
        return options + overrides(
            BACKBONE=str(backbones.write(folder / "w.safetensors", "dinov2"))
        )
    if recipe.startswith(("omniglot_maml_paper", "omniglot_reptile_paper")):
        options += ["-p", "omniglot.shares=(1, 1, 1)"]
    options += overrides(DATASET="things") if kind == "tfds" else []
    return options + overrides(IMAGE_SIZE=16) + overrides(FILTERS=2) * filters
