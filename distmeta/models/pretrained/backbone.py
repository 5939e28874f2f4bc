"""A pretrained image model: its files, its preprocessing and its features."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import linen as nn

from distmeta.core import target
from distmeta.core.checks import Side, check_fields
from distmeta.core.errors import InputError, some
from distmeta.core.trees import PyTree
from distmeta.data.episodes.rows import blocks
from distmeta.data.images.decoding import Decoding
from distmeta.data.images.format import ImageFormat
from distmeta.models.pretrained import dinov2, resnet
from distmeta.runtime.mesh import use_cpu_devices

WEIGHTS = "model.safetensors"
CONFIGS = ("config.json", "preprocessor_config.json")

_KNOWN = "timm/resnet18.a1_in1k, timm/resnet50.a1_in1k and facebook/dinov2-small"
# An array by which each family is recognised.
_FAMILIES = {"conv1.weight": resnet.from_torch, "embeddings.cls_token": dinov2.from_torch}
_IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
_BATCH_PIXELS = {"cpu": 2 * 224**2}
_ACCELERATOR_BATCH_PIXELS = 128 * 224**2


@dataclasses.dataclass(frozen=True)
class Backbone:
    """A ResNet or DINOv2. Give the same one to `image_folder` and to `Pretrained`.

    Attributes:
      name: On Hugging Face, or the path of a .safetensors file or of a folder that holds one.
      fine_tune_from: As `Network`'s. If it is None, the backbone is wholly frozen.
      image_size: By default, the one that it was published with.
      as_plain: Run it as a plain ResNet, even if its config names another architecture.
    """

    name: str = "facebook/dinov2-small"
    fine_tune_from: str | None = None
    image_size: Side | None = None
    as_plain: bool = False

    def __post_init__(self) -> None:
        check_fields(self)

    @functools.cached_property
    def files(self) -> dict[str, Path]:
        """The weights, and the configs that lie beside them."""
        path = Path(self.name).expanduser()
        if not path.exists():
            if path.suffix == ".safetensors" or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", self.name):
                raise InputError(f"BACKBONE {self.name!r} is no file, nor a name like {_KNOWN}.")
            path = _downloaded(self.name)
        if not (weights := path / WEIGHTS if path.is_dir() else path).is_file():
            raise InputError(f"BACKBONE {self.name!r} holds no {WEIGHTS}.")
        beside = {name: weights.with_name(name) for name in CONFIGS}
        return {WEIGHTS: weights} | {name: file for name, file in beside.items() if file.is_file()}

    @functools.cached_property
    def format(self) -> ImageFormat:
        # Whether or not features are then computed, so that a resumed run has the same devices.
        use_cpu_devices()
        digest = hashlib.sha256(json.dumps(self._normalisation).encode())
        digest.update(self.files[WEIGHTS].read_bytes())
        local = Path(self.name).expanduser()
        name = str(local.absolute()) if local.exists() else self.name
        return ImageFormat(self._decoding, name, digest.hexdigest(), self.fine_tune_from is None)

    @functools.cached_property
    def network(self) -> tuple[nn.Module, PyTree]:
        """The flax module and its pretrained parameters."""
        try:
            weights = safetensors.numpy.load_file(self.files[WEIGHTS])
        except safetensors.SafetensorError as error:
            raise InputError(
                f"{self.files[WEIGHTS]} is not a whole safetensors file ({error}). PyTorch's own "
                "files can run code, so convert them with safetensors.torch.save_file."
            ) from None
        weights = {name: x.astype(np.float32, copy=False) for name, x in weights.items()}
        if "conv1.weight" in weights and not self.as_plain:
            self._check_plain(weights)
        image = jax.ShapeDtypeStruct((1, *self._decoding.shape), jnp.float32)
        for convert in (convert for mark, convert in _FAMILIES.items() if mark in weights):
            with contextlib.suppress(KeyError):
                module, params = convert(weights, self._decoding.size)
                wanted = jax.eval_shape(module.init, jax.random.key(0), image)["params"]
                if jax.tree.map(np.shape, wanted) == jax.tree.map(np.shape, params):
                    return module, params
        raise InputError(f"BACKBONE {self.name!r} is not a plain ResNet or DINOv2, like {_KNOWN}.")

    def _check_plain(self, weights: dict[str, np.ndarray]) -> None:
        """An anti-aliased ResNet has the very arrays of a plain one, so only its config tells."""
        architecture = self._config.get("architecture", "resnet0")
        changes = self._config.get("model_args", {}).keys() - {"num_classes", "drop_rate"}
        others = [name for name in weights if not re.fullmatch(resnet.ARRAYS, name)]
        if not re.fullmatch(r"(wide_|tv_|gluon_)?resnet\d+(_2|_v1b)?", architecture):
            others = [architecture]
        if others := [*others, *sorted(changes)]:
            raise InputError(
                f"BACKBONE {self.name!r} is not a plain ResNet ({some(others)}), so its features "
                f"would come out wrong. Use one like {_KNOWN}."
            )

    def normalised(self, x: jax.Array) -> jax.Array:
        """The backbone's input, from pixels in [0, 1]."""
        mean, deviation = (jnp.asarray(values, x.dtype) for values in self._normalisation)
        return (x - mean) / deviation

    def encode(self, pixels: np.ndarray) -> np.ndarray:
        """The features of uint8 images. Batches have one size, so no image affects another."""
        budget = _BATCH_PIXELS.get(target.current().platform, _ACCELERATOR_BATCH_PIXELS)
        size = max(1, budget // pixels[0, ..., 0].size)
        copies = itertools.cycle(self._on_devices)
        with jax.default_matmul_precision("highest"):
            parts = [
                self._encode(next(copies), pixels[batch]) for batch in blocks(len(pixels), size)
            ]
        return np.concatenate(jax.device_get(parts))[: len(pixels)]

    @functools.cached_property
    def _encode(self) -> Any:
        module = self.network[0]
        return jax.jit(lambda params, x: module.apply({"params": params}, self.normalised(x / 255)))

    @functools.cached_property
    def _on_devices(self) -> list[PyTree]:
        return [jax.device_put(self.network[1], device) for device in jax.local_devices()]

    @functools.cached_property
    def _config(self) -> dict[str, Any]:
        """All configs merged. Those of timm and of transformers share no key that is read."""
        config: dict[str, Any] = {}
        for name in self.files.keys() & CONFIGS:
            try:
                found = json.loads(self.files[name].read_bytes())
            except ValueError as error:
                raise InputError(f"{self.files[name]} is not JSON: {error}.") from None
            config |= found | found.get("pretrained_cfg", {})
        return config

    @property
    def _normalisation(self) -> tuple[list[float], list[float]]:
        get = self._config.get
        return get("mean", get("image_mean", _IMAGENET[0])), get(
            "std", get("image_std", _IMAGENET[1])
        )

    @property
    def _decoding(self) -> Decoding:
        config, own, share = self._config, 224, 224 / 256
        if "input_size" in config:
            own, share = config["input_size"][-1], config["crop_pct"]
        elif "crop_size" in config:
            own = config["crop_size"]["height"]
            share = own / config["size"]["shortest_edge"]
        size, resampling = self.image_size or own, config.get("interpolation", "bicubic")
        return Decoding(
            size,
            crop_from=int(size / share),
            resampling=resampling,
            round_margins="crop_size" not in config,
        )


def _downloaded(name: str) -> Path:
    import huggingface_hub  # Slow to import.

    download = functools.partial(
        huggingface_hub.snapshot_download, name, allow_patterns=[WEIGHTS, *CONFIGS]
    )
    # A copy that is here must not change under a run, nor need the network.
    with contextlib.suppress(OSError):
        if (path := Path(download(local_files_only=True)) / WEIGHTS).exists():
            return path
    try:
        return Path(download())
    except Exception as error:  # The client raises many types.
        raise InputError(
            f"Cannot get BACKBONE {name!r} from Hugging Face: {str(error).splitlines()[0]:.200} "
            f"Check the name, or give the path of a copy. {_KNOWN} are known to work."
        ) from None
