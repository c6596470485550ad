"""A vision-language model's prompts: its chat template, and the processor that makes room for each image."""

import threading
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

from outrider.files import read_optional_json
from outrider.text.messages import Found
from outrider.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class ImageInputs:
    """A prompt with images. They are kept as they were given, since a processor's tensors can be far larger."""

    text: str
    sources: Found
    digest: bytes  # of the pixels
    add_special_tokens: bool

    @property
    def key(self) -> Hashable:
        """All that the processor's result depends on."""
        return self.text, self.digest, self.add_special_tokens


class ImageProcessor:
    def __init__(self, folder: Path, tokenizer: Tokenizer, trust_remote_code: bool) -> None:
        self._folder, self._tokenizer, self._trust_remote_code = folder, tokenizer, trust_remote_code
        self._template = _read_template(folder)
        self._backend: Any = None  # loaded for the first image: text needs none of its dependencies
        self._lock = threading.Lock()
        # Those of the prompt that was checked last, which as a rule is the next to run.
        self._latest: tuple[Hashable, dict[str, Any]] | None = None

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template: str | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> tuple[list[int], ImageInputs | None]:
        found: Found = []
        text = self._tokenizer.render_chat(
            messages,
            self._template if chat_template is None else chat_template,
            chat_template_kwargs or {},
            found,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )
        if not found:
            return self._tokenizer.encode(text, add_special_tokens=False), None
        return self.encode(text, found, add_special_tokens=False)

    def encode(self, text: str, sources: Found, *, add_special_tokens: bool) -> tuple[list[int], ImageInputs]:
        """The ids of a text that holds the model's mark for each image."""
        images, digest = _open(sources)
        pictures = ImageInputs(text, sources, digest, add_special_tokens)
        inputs = self._process(pictures, images)
        self._latest = pictures.key, inputs
        return inputs["input_ids"][0].tolist(), pictures

    def inputs(self, pictures: ImageInputs) -> dict[str, Any]:
        """What the model's own forward pass takes for this prompt."""
        images, digest = _open(pictures.sources)
        if digest != pictures.digest:
            raise ValueError("an image changed while its prompt was waiting; send the prompt again")
        if (latest := self._latest) is not None and latest[0] == pictures.key:
            self._latest = None
            return latest[1]
        return self._process(pictures, images)

    def _process(self, pictures: ImageInputs, images: list[Any]) -> dict[str, Any]:
        options = {"add_special_tokens": pictures.add_special_tokens, "return_tensors": "pt"}
        with self._lock:
            backend = self._backend = self._backend or self._load()
            try:
                return dict(backend(text=[pictures.text], images=[images], **options))
            except Exception as error:  # each processor has checks of its own
                raise ValueError(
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


def _open(sources: Found) -> tuple[list[Any], bytes]:
    """The images, and a digest of their pixels."""
    from outrider.text.images import MAX_IMAGES, open_image

    if len(sources) > MAX_IMAGES:
        raise ValueError(f"the prompt has {len(sources)} images, and the limit is {MAX_IMAGES}; send fewer")
    images, digest = [open_image(source, name) for name, source in sources], sha256()
    for image in images:
        digest.update(f"{image.size}".encode())
        digest.update(image.tobytes())
    return images, digest.digest()


def _read_template(folder: Path) -> str | None:
    """Older processors keep a template apart from the tokenizer's, which then may not know of images."""
    template = read_optional_json(folder / "chat_template.json").get("chat_template")
    return template if isinstance(template, str) and not (folder / "chat_template.jinja").is_file() else None
