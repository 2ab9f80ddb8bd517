"""Opens the images that a request carries. No URL is fetched, and no path is opened."""

import base64
import io
from collections.abc import Sequence
from typing import TYPE_CHECKING

from aotc.server import limits
from aotc.server.refusals import Refusal, check_limit

if TYPE_CHECKING:
    import PIL.Image

# Some of Pillow's other formats run a program, such as Ghostscript.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")


def image_data(url: str, param: str) -> str:
    """The base64 text of a data URL."""
    head, _, data = url.partition(",")
    if not (head[:5].lower() == "data:" and head[-7:].lower() == ";base64"):
        raise Refusal(
            f"{param} must be a data URL, such as data:image/png;base64,...: this server fetches nothing",
            param,
        )
    return data


def open_images(encoded: Sequence[str]) -> list["PIL.Image.Image"]:
    """The images in RGB, and upright. Their sizes are checked before any is decoded."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        opened = [Image.open(io.BytesIO(base64.b64decode(data)), formats=_FORMATS) for data in encoded]
        pixels = [image.width * image.height for image in opened]
        check_limit(max(pixels), limits.IMAGE_PIXELS, "pixels in one image", "messages")
        check_limit(sum(pixels), limits.ALL_IMAGE_PIXELS, "pixels in its images", "messages")
        return [ImageOps.exif_transpose(image).convert("RGB") for image in opened]
    except UnidentifiedImageError:
        raise Refusal(f"an image is in none of the formats {', '.join(_FORMATS)}", "messages") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise Refusal(f"cannot read an image: {error}", "messages") from None
