"""Files as phones and screenshots make them, and files that are refused."""

import numpy as np
import pytest
from PIL import Image

from tests.vision_models import file_of, random_picture
from tokenbus_common.images.reading import UnreadableImageError, read_image

ORANGE = (230, 120, 20)
PLAIN = Image.new("RGB", (40, 24), ORANGE)


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (file_of(PLAIN, "JPEG", quality=100, progressive=True), ORANGE),
        (file_of(PLAIN, "MPO", save_all=True, append_images=[PLAIN.rotate(9)], quality=100), ORANGE),
        (file_of(PLAIN.convert("CMYK"), "JPEG", quality=100), ORANGE),
        (file_of(PLAIN, "WEBP", lossless=True), ORANGE),
        (file_of(PLAIN.quantize(), "GIF", save_all=True, append_images=[Image.new("P", PLAIN.size)]), ORANGE),
        (file_of(PLAIN.quantize()), ORANGE),
        (file_of(PLAIN.quantize(), transparency=0), (255, 255, 255)),
        (file_of(Image.new("RGBA", PLAIN.size, (0, 0, 0, 51))), (204, 204, 204)),
        (file_of(Image.new("LA", PLAIN.size, (0, 0))), (255, 255, 255)),
        (file_of(Image.new("I;16", PLAIN.size, 100 * 257)), (100, 100, 100)),
        (file_of(Image.new("1", PLAIN.size, 1)), (255, 255, 255)),
    ],
    ids=["jpeg", "mpo", "cmyk", "webp", "gif", "palette", "clear palette", "alpha", "grey alpha", "16 bits", "1 bit"],
)
def test_every_kind_of_file_gives_its_colour(data, colour):
    image = read_image(data)
    assert (image.mode, image.size) == ("RGB", PLAIN.size)
    assert np.abs(np.array(image, int) - colour).max() <= 2


@pytest.mark.parametrize("file_format", ["PNG", "WEBP"])
def test_a_lying_photo_is_turned_upright(file_format):
    upright = random_picture(8, 5)
    exif = Image.Exif()
    exif[0x0112] = 6
    data = file_of(upright.transpose(Image.Transpose.ROTATE_90), file_format, exif=exif, lossless=True)
    assert read_image(data).tobytes() == upright.tobytes()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is no PNG"),
        (file_of(PLAIN, "TIFF"), "is no PNG"),
        (file_of(random_picture(50, 50))[:-300], "is damaged"),
        (file_of(random_picture(50, 50), "JPEG")[:-300], "is damaged"),
        (file_of(Image.new("1", (9000, 8000)))[:100], "has 9000 x 8000 pixels; the limit is 64,000,000"),
    ],
    ids=["empty", "tiff", "cut png", "cut jpeg", "huge"],
)
def test_a_bad_file_is_refused_by_its_cause(data, cause):
    with pytest.raises(UnreadableImageError, match=cause):
        read_image(data)
