"""How far an engine's next-token distributions are from float32 Transformers', on the same positions."""

import hashlib
import json
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch

from outrider.files import atomic_path, cache_folder, write_json
from outrider.models.checkpoint import Checkpoint
from peers.kit import Kit
from peers.prompts import Tokens
from peers.settings import LLAMA, OPENVINO, OURS, TRANSFORMERS, Setting, ours

NUM_PROMPTS, MAX_TOKENS = 20, 64
WEIGHTS = {
    **{name: (OURS, name) for name in ("int4", "int8", "bfloat16", "float16", "float32")},
    **{name: (LLAMA, name) for name in ("Q4_0", "Q8_0")},
    **{f"openvino-{name}": (OPENVINO, name) for name in ("int4", "int8")},
}


def scoring_setting(model: str, name: str) -> Setting:
    engine, weights = WEIGHTS[name]
    options = {"drafter": "none", "enable_prefix_caching": False} if engine == OURS else {}
    return Setting(engine, model, weights, options)


class Reference:
    """The model's greedy answers in int8, and float32's logits along them. Both are kept in Outrider's cache."""

    def __init__(self, kit: Kit, model: str, prompts: list[Tokens], max_tokens: int) -> None:
        self._kit = kit
        folder = Checkpoint.open(model).folder.resolve()
        files = sorted((path.name, path.stat().st_mtime) for path in folder.glob("*.safetensors"))
        key = hashlib.sha256(json.dumps([str(folder), files, prompts, max_tokens]).encode()).hexdigest()[:16]
        self._folder = cache_folder() / "quality" / key
        index = self._folder / "texts.json"
        if not index.exists():
            with closing(kit.start(ours(model, 8, "none"))) as process:
                answers = process.call("generate", prompts=prompts, max_tokens=max_tokens)["answers"]
            self._folder.mkdir(parents=True, exist_ok=True)
            self._texts = [(prompt + answer[:-1], len(answer)) for prompt, answer in zip(prompts, answers, strict=True)]
            for number, logits in enumerate(self._logits(Setting(TRANSFORMERS, model, "float32"))):
                with atomic_path(self._folder / f"{number}.npy") as temporary:
                    np.save(temporary, logits)
            write_json(index, self._texts)
        self._texts = json.loads(index.read_text())

    def compare(self, setting: Setting) -> dict[str, Any]:
        """For each prompt: its positions, their summed KL, and how many have float32's top token."""
        texts = []
        for number, logits in enumerate(self._logits(setting)):
            exact, own = (
                torch.from_numpy(rows).double().log_softmax(1)
                for rows in (np.load(self._folder / f"{number}.npy"), logits)
            )
            divergence, same = (exact.exp() * (exact - own)).sum(), (exact.argmax(1) == own.argmax(1)).sum()
            texts.append({"positions": len(exact), "divergence": float(divergence), "same": int(same)})
        return {"texts": texts}

    def _logits(self, setting: Setting) -> Iterator[np.ndarray]:
        with closing(self._kit.start(setting, scoring=True)) as process, tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "logits.npy"
            for tokens, count in self._texts:
                process.call("score", tokens=tokens, count=count, path=str(path))
                yield np.load(path)


def means(scores: dict[str, Any]) -> tuple[int, float, float]:
    """The positions, the mean KL, and the share with the same top token."""
    count, divergence, same = (
        sum(text[key] for text in scores["texts"]) for key in ("positions", "divergence", "same")
    )
    return count, divergence / count, same / count
