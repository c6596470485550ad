"""Runs a vision-language model's processor, which expands each image's placeholder and prepares its pixels."""

import threading
from collections.abc import Hashable
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

from outrider.errors import InputError
from outrider.files import read_optional_json

ImageSources = list[tuple[str, object]]  # Each image's field, such as "messages[0].content[1]", and its source.


@dataclass(frozen=True)
class ImageInputs:
    """A prompt with images. They are kept as they were given, since a processor's tensors can be far larger."""

    text: str
    sources: ImageSources
    digest: bytes  # of the pixels
    add_special_tokens: bool

    @property
    def key(self) -> Hashable:
        """A cache key, made of all that the processor's output depends on."""
        return self.text, self.digest, self.add_special_tokens


class ImageProcessor:
    """Wraps Transformers' processor for one model. Any thread may call it."""

    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        self._folder, self._trust_remote_code = folder, trust_remote_code
        self.chat_template = _read_template(folder)
        self._backend: Any = None  # loaded for the first image: text needs none of its dependencies
        self._lock = threading.Lock()
        # The processor's output for the prompt that was checked last. That prompt usually runs next, and reuses it.
        self._latest: tuple[Hashable, dict[str, Any]] | None = None

    def encode(self, text: str, sources: ImageSources, *, add_special_tokens: bool) -> tuple[list[int], ImageInputs]:
        """The ids of a text that holds the model's placeholder for each image."""
        opened, digest = _open(sources)
        images = ImageInputs(text, sources, digest, add_special_tokens)
        inputs = self._process(images, opened)
        self._latest = images.key, inputs
        return inputs["input_ids"][0].tolist(), images

    def inputs(self, images: ImageInputs) -> dict[str, Any]:
        """What the model's own forward pass takes for this prompt."""
        opened, digest = _open(images.sources)
        if digest != images.digest:
            raise InputError("an image changed while its prompt was waiting; send the prompt again")
        if (latest := self._latest) is not None and latest[0] == images.key:
            self._latest = None
            return latest[1]
        return self._process(images, opened)

    def _process(self, images: ImageInputs, opened: list[Any]) -> dict[str, Any]:
        options = {"add_special_tokens": images.add_special_tokens, "return_tensors": "pt"}
        with self._lock:
            backend = self._backend = self._backend or self._load()
            try:
                return dict(backend(text=[images.text], images=[opened], **options))
            except Exception as error:  # each processor has checks of its own
                raise InputError(
                    f"the model's processor refused the images ({error}); check their sizes, and that the text "
                    "holds the model's image mark once for each"
                ) from None

    def _load(self) -> Any:
        from transformers import AutoProcessor

        try:
            backend = AutoProcessor.from_pretrained(self._folder, trust_remote_code=self._trust_remote_code)
        except Exception as error:
            cause = " ".join(str(error).split())[:300]
            remedy = "install what it names" if isinstance(error, ImportError) else "download the model again"
            raise ValueError(f"the model's image processor cannot be loaded ({cause}); {remedy}") from None
        if getattr(backend, "image_processor", None) is None:
            raise ValueError(f"{self._folder} has no image processor (preprocessor_config.json); download it again")
        return backend


def _open(sources: ImageSources) -> tuple[list[Any], bytes]:
    """The images, and a digest of their pixels."""
    from outrider.text.images import MAX_IMAGES, open_image

    if len(sources) > MAX_IMAGES:
        raise InputError(f"the prompt has {len(sources)} images, and the limit is {MAX_IMAGES}; send fewer")
    opened, digest = [open_image(source, name) for name, source in sources], sha256()
    for image in opened:
        digest.update(f"{image.size}".encode())
        digest.update(image.tobytes())
    return opened, digest.digest()


def _read_template(folder: Path) -> str | None:
    """The processor's own chat template. Older models keep one, since their tokenizer's may not know of images."""
    template = read_optional_json(folder / "chat_template.json").get("chat_template")
    return template if isinstance(template, str) and not (folder / "chat_template.jinja").is_file() else None
