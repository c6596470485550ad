"""Running some of a Transformers model's layers. Its own loop stays: the other layers hand on what they are given."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from outrider.batch import Batch
from outrider.cache import Cache
from outrider.models.hosted.arguments import tensors_in, with_items
from outrider.models.hosted.attention import UnfitError
from outrider.models.hosted.context import Context
from outrider.models.hosted.layout import Layout, first_tensor, some_tokens
from outrider.models.hosted.model import HostedModel
from outrider.protocols import Taps

_TRIED_ROWS = 5


class HostedStage(HostedModel):
    def __init__(self, module: Any, context: Context, layout: Layout, streamed_bytes: int, span: range) -> None:
        super().__init__(module, context, layout, streamed_bytes)
        self._span = span

    def forward(self, batch: Batch, cache: Cache, taps: Taps | None = None, stream: Tensor | None = None) -> Tensor:
        """Any stage but the last returns the stream that leaves it."""
        with ExitStack() as hooks:
            if stream is not None:
                hooks.callback(_feed(self._layers[self._span.start], stream[None]))
            if self._span.stop == len(self._layers):
                return super().forward(batch, cache, taps)
            layers = (*(taps.layers if taps else ()), self._span.stop)
            states = batch.tokens.new_empty(len(batch.tokens), len(layers), self.hidden_size, dtype=torch.float32)
            super().forward(batch, cache, Taps(layers, states))
        if taps is not None:
            taps.states[: len(states)] = states[:, :-1]
        return states[:, -1].contiguous()


def hollow(layer: nn.Module, num_results: int) -> None:
    """It keeps its class and plain attributes, which the model's loop may read."""
    layer._modules.clear()
    layer._parameters.clear()
    layer._buffers.clear()
    layer.__dict__["forward"] = _passing_on(num_results)


def check_stage(model: Any, layout: Layout, span: range) -> int:
    """Try on a whole sketch whether these layers need only the stream. Returns how many results a layer gives."""
    decoder, layers = model.get_submodule(layout.decoder), model.get_submodule(layout.layers)

    def run() -> tuple[Tensor, Tensor, int]:
        seen: list[Any] = []
        with ExitStack() as hooks:
            hooks.callback(_watch(layers, span.start, seen))
            hooks.callback(_watch(layers, span.stop, seen))
            hook = layers[span.start].register_forward_hook(lambda _, args, result: results.append(result))
            hooks.callback(hook.remove)
            model(input_ids=some_tokens(_TRIED_ROWS), use_cache=False)
        return seen[0], seen[1], len(results[0]) if isinstance(results[0], tuple) else 0

    results: list[Any] = []
    entering, leaving, num_results = run()
    with ExitStack() as undo:
        for index, layer in enumerate(layers):
            if index not in span:
                layer.__dict__["forward"] = _passing_on(num_results)
                undo.callback(layer.__dict__.pop, "forward")
        if span.start:
            undo.callback(_feed(layers[span.start], entering))
            undo.callback(decoder.get_input_embeddings().register_forward_hook(lambda _, args, y: 0 * y).remove)
        if not torch.dist(run()[1], leaving) <= 1e-5 * leaving.norm():
            raise UnfitError("passes more than one stream of states from layer to layer")
    return num_results


def _passing_on(num_results: int) -> Callable[..., Any]:
    def forward(*args: Any, **kwargs: Any) -> Any:
        stream = first_tensor((args, kwargs))
        return (stream, *[None] * (num_results - 1)) if num_results else stream

    return forward


def _feed(layer: nn.Module, stream: Tensor) -> Callable[[], None]:
    def replace(_: nn.Module, args: Any, kwargs: Any) -> Any:
        return with_items((args, kwargs), {next(tensors_in((args, kwargs)))[0]: stream})

    return layer.register_forward_pre_hook(replace, with_kwargs=True).remove


def _watch(layers: Any, index: int, seen: list[Tensor]) -> Callable[[], None]:
    if index == len(layers):
        return layers[-1].register_forward_hook(lambda _, args, y: seen.append(first_tensor(y).clone())).remove
    return (
        layers[index]
        .register_forward_pre_hook(lambda _, *given: seen.append(first_tensor(given).clone()), with_kwargs=True)
        .remove
    )
