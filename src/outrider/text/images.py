"""Opening the images that users give: PIL images, files, bytes and data URLs."""

import base64
import binascii
import io
import os
import re
import warnings
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
from PIL import Image, ImageOps

from outrider.errors import InputError

MAX_PIXELS = 64_000_000
MAX_FILE_BYTES = 256 << 20
MAX_IMAGES = 64  # in one prompt

# Pillow opens some other formats by running outside programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")


def open_image(source: object, name: str) -> Image.Image:
    """An upright RGB image, with anything transparent on white. Its size is checked before it is decoded."""
    data = None if isinstance(source, Image.Image) else _read(source, name)
    limit = f"and the limit is 1 to {MAX_PIXELS:,} in all; resize it"
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = source if isinstance(source, Image.Image) else Image.open(io.BytesIO(data or b""), formats=_FORMATS)
        if not 0 < image.width * image.height <= MAX_PIXELS:
            fault = f"{image.width:,} by {image.height:,} pixels, {limit}"
        elif image.mode in ("I", "F"):
            fault = "32-bit or signed pixels, whose scale is not known; save it with 8 or 16 unsigned bits"
        else:
            return _to_rgb(_upright(image))
    except Image.DecompressionBombError:
        fault = f"far too many pixels, {limit}"
    except Image.UnidentifiedImageError:
        raise InputError(f"{name} is not an image in a known format; use one of {', '.join(_FORMATS)}", name) from None
    except Exception as error:  # each decoder has errors of its own
        raise InputError(f"{name} is damaged or cut off ({error}); save the image again", name) from None
    raise InputError(f"{name} has {fault}", name)


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    try:
        return ImageOps.exif_transpose(image)
    except Exception:  # broken metadata does not keep a viewer from showing the pixels
        return image


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # a plain conversion would clip all but the darkest values to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _read(source: object, name: str) -> bytes:
    if isinstance(source, bytes | bytearray):
        return bytes(source)
    if not isinstance(source, str | os.PathLike) or not source:
        raise InputError(f"{name} holds no image; give a PIL image, a file's path or a data URL", name)
    location = os.fsdecode(source)
    if location[:5].lower() == "data:":
        return decode_data_url(location, name)
    if location[:7].lower() == "file://":
        location = unquote(urlsplit(location).path)
    elif re.match(r"[a-z][a-z0-9+.-]*://", location, re.IGNORECASE):
        raise InputError(f"{name} is a URL, and nothing is downloaded; give a file's path or a data URL", name)
    try:
        with Path(location).expanduser().open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{_with_path(name, location)} cannot be read ({cause}); check the path", name) from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{_with_path(name, location)} is larger than {MAX_FILE_BYTES >> 20} MiB; resize it", name)
    return data


def _with_path(name: str, location: str) -> str:
    return name if location[:80] in name else f"{name} ({location[:200]!r})"


def decode_data_url(url: str, name: str) -> bytes:
    header, _, body = url.partition(",")
    try:
        if header.lower().endswith(";base64"):
            text = "".join(unquote(body).split()).replace("-", "+").replace("_", "/").rstrip("=")
            return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except (binascii.Error, ValueError):
        pass
    raise InputError(f"{name} is not a valid data URL; write it as data:image/png;base64,...", name)
