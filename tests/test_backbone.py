import contextlib
import json
import shutil

import numpy as np
import polars as pl
import pytest
import safetensors.numpy

import distmeta
from distmeta import Backbone, InputError
from distmeta.storage import stored
from tests import backbones, samples

# The sums of each quarter of the features, from timm and transformers: tools/check_backbones.py.
ORIGINALS = {
    "basic": [3.2216, 0.9043, 4.8904, 3.3968],
    "bottleneck": [15.9083, 19.2718, 18.3715, 16.533],
    "dinov2": [2.0126, -4.4195, 2.3211, -0.6865],
}
SHORT = samples.overrides(STEPS=3, TASKS=1, EVAL_EPISODES=4, IMAGE_SIZE=16, SHOTS=2, QUERIES=1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ORIGINALS)
def test_features_are_those_of_the_pytorch_original(kind, tmp_path):
    backbone = Backbone(str(backbones.write(tmp_path / "w.safetensors", kind)), image_size=32)
    features = backbone.encode(backbones.PIXELS)
    np.testing.assert_allclose(features.reshape(4, -1).sum(1), ORIGINALS[kind], atol=3e-4)


def test_the_config_beside_the_weights_gives_the_preprocessing(tmp_path):
    backbones.write(tmp_path / "model.safetensors", "basic")
    config = {"input_size": [3, 64, 64], "crop_pct": 0.8, "mean": [0.5] * 3, "std": [0.25] * 3}
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": config}))
    backbone = Backbone(str(tmp_path))
    assert (backbone.format.decoding.size, backbone.format.decoding.crop_from) == (64, 80)
    assert backbone.normalised(np.ones(3, np.float32)).tolist() == [2, 2, 2]


def test_what_is_not_a_known_backbone_is_refused(tmp_path):
    weights = backbones.weights("basic")
    weights["layer1.0.se.fc1.weight"] = weights["conv1.weight"]
    safetensors.numpy.save_file(weights, tmp_path / "other.safetensors")
    (tmp_path / "pickled.pth").write_bytes(b"\x80\x02" * 20)
    for name, message in {
        "other.safetensors": "not a plain ResNet",
        "pickled.pth": "can run code",
        "absent.safetensors": "is no file",
    }.items():
        with pytest.raises(InputError, match=message):
            Backbone(str(tmp_path / name)).encode(backbones.PIXELS)


def test_frozen_features_are_computed_once_and_again_only_for_a_changed_class(
    tmp_path, monkeypatch
):
    folder, encoded = samples.write_folder(tmp_path / "images", range(100, 115)), []
    backbone = Backbone(str(backbones.write(tmp_path / "w.safetensors", "basic")), image_size=16)
    encode = Backbone.encode

    def counted(self, pixels):
        encoded.append(len(pixels))
        return encode(self, pixels)

    monkeypatch.setattr(Backbone, "encode", counted)
    digests = [distmeta.image_folder(folder, backbone=backbone).digest for _ in range(2)]
    assert (sum(encoded), digests[0]) == (90, digests[1])
    (folder / "kind 103/0.png").write_bytes(samples.flat_png(1, 2))
    assert distmeta.image_folder(folder, backbone=backbone).digest != digests[0]
    assert sum(encoded) == 96


@pytest.mark.slow
@pytest.mark.parametrize("start", [None, "layer4"])
def test_an_export_carries_its_backbone(start, command, folder_path, tmp_path):
    file, run = backbones.write(tmp_path / "w.safetensors", "basic"), tmp_path / "run"
    settings = samples.overrides(BACKBONE=str(file), FINE_TUNE_FROM=start)
    options = "--data", folder_path, "--workdir", run
    assert command("train", "folder_pretrained", *SHORT, *settings, *options)[0] == 0
    assert samples.result_of(run)["baselines"]["nearest_neighbour"]["accuracy"]["mean"] > 0.5

    arrays, first = stored.read(run).arrays, Backbone(str(file)).network[1]
    if start is None:
        assert not [name for name in arrays if "backbone" in name]
    else:
        for stage, moved in (("layer3", False), ("layer4", True)):
            now = arrays[f"meta.params.model.backbone.{stage}.block_0.conv1.kernel"]
            assert (now != first[stage]["block_0"]["conv1"]["kernel"]).any() == moved

    support = samples.write_folder(tmp_path / "support", [20, 21], [0, 1])
    expected = distmeta.load(run).adapt(support).predict(folder_path)
    distmeta.export(run, tmp_path / "export")
    file.unlink()
    shutil.rmtree(run)
    found = distmeta.load(tmp_path / "export").adapt(support).predict(folder_path)
    assert pl.DataFrame.equals(found, expected)


def test_a_resnet_with_a_plain_ones_arrays_is_told_by_its_config(tmp_path):
    backbones.write(tmp_path / "model.safetensors", "basic")
    for architecture, is_plain in {
        "resnet18": True,
        "resnetblur18": False,
        "resnetaa50": False,
    }.items():
        config = {"architecture": architecture, "pretrained_cfg": {"tag": "a1"}}
        (tmp_path / "config.json").write_text(json.dumps(config))
        with (
            contextlib.nullcontext() if is_plain else pytest.raises(InputError, match=architecture)
        ):
            Backbone(str(tmp_path), image_size=32).encode(backbones.PIXELS)
