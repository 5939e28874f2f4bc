import numpy as np
import pytest

from distmeta import Augmentation, InputError, Sampling, from_arrays
from distmeta.core.addresses import grid

IMAGE = np.random.default_rng(0).integers(60, 120, size=(5, 6, 3), dtype=np.uint8)
ADDRESSES = grid(0, "train", np.arange(2), np.arange(50))


def augmented(**options):
    x = np.broadcast_to(IMAGE, (100, 3, *IMAGE.shape))
    augmentation = Augmentation(**options)
    changes = augmentation.draw(ADDRESSES, "support", 3)
    return augmentation.apply(x, changes).reshape(-1, *IMAGE.shape)


def test_a_shift_is_a_crop_of_the_padded_image():
    padded = np.pad(IMAGE, ((1, 1), (1, 1), (0, 0)))
    crops = {padded[i : i + 5, j : j + 6].tobytes() for i, j in np.ndindex(3, 3)}
    assert {image.tobytes() for image in augmented(shift=1)} == crops


def test_half_of_the_images_are_mirrored():
    x = augmented(flip=True)
    same, mirrored = ((x == image).all((1, 2, 3)) for image in (IMAGE, IMAGE[:, ::-1]))
    assert (same ^ mirrored).all()
    assert 0.4 < mirrored.mean() < 0.6


def test_jitter_scales_brightness_contrast_and_saturation():
    factors = 1 + 0.4 * (2 * ADDRESSES.uniform("support jitter", 3, 3).reshape(-1, 3) - 1)
    for found, (brightness, contrast, saturation) in zip(
        augmented(jitter=0.4), factors, strict=True
    ):
        x = IMAGE * brightness
        grey = x @ [[0.299], [0.587], [0.114]]
        x = grey + saturation * (x - grey)
        assert np.abs(found - (grey.mean() + contrast * (x - grey.mean()))).max() < 0.56


def test_only_training_episodes_change_and_alike_on_any_host():
    images = np.random.default_rng(0).integers(256, size=(120, 4, 4, 1), dtype=np.uint8)
    changed = Sampling(
        2, 1, 1, train_ways=3, train_shots=2, augmentation=Augmentation(1, True, 0.2)
    )
    plain, source = (
        from_arrays(images, np.arange(120) // 4, s) for s in (Sampling(2, 1, 1), changed)
    )
    np.testing.assert_equal(source.sample(ADDRESSES), plain.sample(ADDRESSES))
    training = grid(0, "train", np.arange(2), np.arange(5), training=True)
    x = source.sample(training).support_x
    assert x.shape == (10, 6, 4, 4, 1)
    assert np.mean([(images == image).all((1, 2, 3)).any() for image in x[:, 0]]) < 0.5
    np.testing.assert_equal(source.sample(training[np.arange(3, 7)]).support_x, x[3:7])


def test_vectors_cannot_be_augmented():
    with pytest.raises(InputError, match="needs images"):
        from_arrays(np.ones((300, 3)), np.arange(300) // 6, Sampling(augmentation=Augmentation(1)))
