"""The sandbox's job for an image: to decode it whole, so that no worker meets a bad file."""

import json

from tokenbus_common.images.reading import UnreadableImageError, read_image
from tokenbus_tokenizer.sandbox.job import Handler


def load_measuring_job() -> Handler:
    """The handler takes the file, and returns JSON: the upright width and height, or what is wrong."""

    def measure(data: bytes) -> bytes:
        try:
            return json.dumps(read_image(data).size).encode()
        except UnreadableImageError as error:
            return json.dumps(str(error)).encode()

    return measure
