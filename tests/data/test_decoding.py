import io
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from distmeta.data.images.decoding import Decoding, Unreadable, decode, extent
from distmeta.data.images.depth import levels_for
from tests import samples

# Dark on the left, light on the right, and mid-grey in the top left quarter.
GREY = np.array([[128, 230], [30, 230]], np.uint8).repeat(16, 0).repeat(16, 1)


def saved(image, kind, **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6  # To be turned clockwise.
    return saved(Image.fromarray(np.rot90(GREY)), "jpeg", exif=exif, quality=98)


def see_through():
    black = np.zeros((32, 32, 3), np.uint8)
    return saved(Image.fromarray(np.dstack([black, 255 - GREY])), "png")


PLAIN = Image.fromarray(GREY)
FORMS = {
    "grey": saved(PLAIN, "png"),
    "palette": saved(PLAIN.convert("RGB").quantize(8), "gif"),
    "CMYK": saved(PLAIN.convert("CMYK"), "jpeg", quality=98),
    "16-bit PNG": saved(Image.fromarray(GREY.astype(np.uint16) * 257), "png"),
    "16-bit TIFF": saved(Image.fromarray(GREY.astype(">u2") * np.uint16(257)), "tiff"),
    "16-bit colour": imagecodecs.png_encode(np.dstack([GREY.astype(np.uint16) * 257] * 3)),
    "float colour": imagecodecs.tiff_encode(
        np.dstack([GREY / np.float32(255)] * 3), photometric="rgb"
    ),
    "float TIFF": saved(Image.fromarray(GREY / np.float32(255)), "tiff"),
    "WebP": saved(PLAIN, "webp", lossless=True),
    "large": saved(PLAIN.resize((1600, 900), Image.Resampling.NEAREST), "jpeg", quality=98),
    "EXIF rotation": turned(),
    "RGBA": see_through(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_an_image_gives_its_pixels(form):
    pixels = decode(FORMS[form], Decoding(32))
    assert pixels.shape == (32, 32, 3)
    np.testing.assert_allclose(pixels[8::16, 8::16, 1].astype(int), GREY[::16, ::16], atol=2)


@pytest.mark.parametrize("width", [64, 6400])
def test_a_crop_keeps_the_centre(width):
    wide = np.zeros((16, width), np.uint8)
    wide[:, width // 2 - 12 : width // 2 + 12] = 200
    assert (decode(samples.png(wide), Decoding(8, crop_from=8)) > 195).all()


def test_an_image_past_the_limit_is_refused_from_its_header():
    encoded = bytearray(samples.png(GREY))
    encoded[16:24] = struct.pack(">II", 90_000, 90_000)
    encoded[29:33] = struct.pack(">I", zlib.crc32(encoded[12:29]))
    with pytest.raises(Unreadable, match="more than 300,000,000 pixels"):
        decode(bytes(encoded), Decoding(8))


@pytest.mark.parametrize(
    ("dtype", "black", "white", "hot"),
    [
        ("f4", 0, 1e-3, 0),
        ("f4", 0, 1, 9999),
        ("u2", 0, 1000, 65535),
        ("u2", 29300, 29500, 29400),
        ("f4", -5, 5, 0),
    ],
)
def test_a_deep_image_keeps_its_shades_whatever_its_range(dtype, black, white, hot):
    values = np.linspace(black, white, 64 * 64).astype(dtype).reshape(64, 64)
    values[0, 0] = hot
    encoded = saved(Image.fromarray(values), "tiff")
    pixels = decode(encoded, Decoding(64, False, levels=levels_for([extent(encoded)]))).ravel()[1:]
    assert len(set(pixels)) > 120
    assert (np.diff(pixels.astype(int)) >= 0).all()
