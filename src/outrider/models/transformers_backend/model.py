"""A packed Transformers model, as the engine's `Model`."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache

from outrider.batch import Batch, ImageEmbeddings, Tree
from outrider.interfaces import AuxHiddenStates
from outrider.kv_cache import KvCache
from outrider.models.transformers_backend import attention, vision
from outrider.models.transformers_backend.context import Context, first_tensor
from outrider.models.transformers_backend.layout import ModelLayout, some_tokens
from outrider.models.transformers_backend.packing import Matmuls
from outrider.models.transformers_backend.recording import Pass, RecordedPass
from outrider.models.transformers_backend.recurrent_state import CACHE_NAMES, Arguments, Recurrence, mixer_forward
from outrider.ops import PackedLinear
from outrider.ops.cpu import MAX_ROWS, CpuOps

_log = logging.getLogger("outrider")

_TRIED_ROWS = 3


class _EarlyExit(BaseException):
    """Stops the model's `forward` at its call of the decoder, and carries a value out."""

    def __init__(self, value: Any) -> None:
        self.value = value


class TransformersModel:
    """Runs the model's own `forward` in two halves: up to the decoder's end, and from there to the logits.

    So whatever the model does around the decoder, such as scaling embeddings or capping logits, is still done by its
    code.
    """

    def __init__(self, module: Any, context: Context, layout: ModelLayout, streamed_bytes: int = 1) -> None:
        self.module, self.context, self.layout = module, context, layout
        self.vocab_size, self.streamed_bytes = layout.vocab_size, streamed_bytes
        self.hidden_size: int = module.config.get_text_config(decoder=True).hidden_size
        self._decoder = module.get_submodule(layout.decoder)
        self._decode = self._decoder.forward
        self._layers = module.get_submodule(layout.layers) if layout.layers else []
        self._table = self._decoder.get_input_embeddings().weight if layout.layers else None
        self._taps: tuple[int, ...] = ()
        self.configs = attention.configs_of(self._decoder)
        self._features = vision.ImageFeatureCache(module)
        with torch.inference_mode():
            tokens = some_tokens(2).to(context.ops.device)
            self._output_type = type(self.reach_decoder(self._decode, input_ids=tokens, use_cache=False))
        self._run_decoder: Callable[..., Any] = self._run_paged
        if layout.cache_name:
            self._run_decoder = Recurrence(
                context, self._run_with_own_cache, layout.decoder_inputs, None, layout.row_by_row
            )
        else:
            attention.select(self.configs, attention.PAGED)
            blank = DynamicCache(config=module.config) if layout.mixers else None
            for name, mixer in layout.mixers.items():
                inner = module.get_submodule(name)
                forward = mixer_forward(inner.forward, mixer, blank)
                inner.forward = Recurrence(context, forward, mixer.inputs, mixer.outputs, layout.row_by_row)

    def detach(self) -> None:
        """Give the modules back their own attention and state."""
        attention.select(self.configs, "eager")
        for name in self.layout.mixers:
            del self.module.get_submodule(name).forward

    @property
    def head(self) -> PackedLinear:
        forward = self.module.get_output_embeddings().forward
        if not isinstance(forward, Matmuls):
            raise ValueError("the target's LM head is not a plain matrix, so a head cannot share it; use 'lookup'")
        return forward.layers[0]

    def embed(self, tokens: Tensor) -> Tensor:
        assert self._table is not None
        return nn.functional.embedding(tokens, self._table)

    def forward(self, batch: Batch, cache: KvCache, aux: AuxHiddenStates | None = None) -> Tensor:
        run, inputs = partial(self._run_modules, cache, aux.layers if aux else ()), _inputs(batch)
        outputs = None
        if isinstance(self.context.ops, CpuOps) and not self.layout.stateful:
            key = self, aux and aux.layers, inputs[1].shape[:-1], torch.get_num_threads()
            if key not in cache.tapes:
                cache.tapes[key] = self._checked_recording(run, batch, inputs)
            if (recording := cache.tapes[key]) and len(batch.tokens) <= MAX_ROWS and not _shows_images(batch):
                outputs = recording.run(batch, inputs)
        hidden, *aux_states = outputs or run(batch, inputs)
        if aux is not None:
            for index, states in enumerate(aux_states):
                aux.states[: len(batch.tokens), index] = states[0]
        return hidden[0]

    def _checked_recording(self, run: Pass, batch: Batch, inputs: Sequence[Tensor]) -> RecordedPass | None:
        """Record the pass, or return None if the recording does not give what the modules give.

        The two are compared on a few of this batch's rows, whose slots the real pass then writes again.
        """
        first = batch.segments[0]
        tokens = first.tree.tokens[:_TRIED_ROWS]
        if first.num_earlier:
            return None
        trial = Batch.build([first._replace(tree=Tree.chain(tokens), images=None)])
        inputs = [tensor[..., : len(tokens)] for tensor in inputs]
        try:
            recording = RecordedPass(self.context, run, inputs)
            pairs = zip(recording.run(trial, inputs) or [], run(trial, inputs), strict=True)
            return recording if all(torch.dist(one, other) <= 1e-4 * other.norm() for one, other in pairs) else None
        except Exception as error:  # the modules themselves still run
            _log.debug("passes cannot be recorded: %r", error)
            return None

    def _run_modules(
        self, cache: KvCache, taps: tuple[int, ...], batch: Batch, inputs: Sequence[Tensor]
    ) -> list[Tensor]:
        def run(*args: Any, **kwargs: Any) -> Any:
            return self._run_decoder(*args, **vision.show(batch, kwargs))

        context, self._taps = self.context, taps
        context.batch, context.cache, context.blocks = batch, cache, vision.blocks_in(batch)
        context.calls = ((batch, kv, call.window) for kv, call in zip(cache.layers, self.layout.calls, strict=True))
        positions = {"position_ids": inputs[1]} if self.layout.takes_positions else {}
        try:
            outputs = self.reach_decoder(run, input_ids=inputs[0], use_cache=False, **positions)
            assert next(context.calls, None) is None
        finally:
            context.batch = context.cache = context.calls = None
            self._taps = context.blocks = ()
        return list(outputs)

    def final_norm(self, states: Tensor) -> Tensor:
        name = self.layout.final_norm
        return (self.module.get_submodule(name)(states[None])[0] if name else states).contiguous()

    def logits(self, hidden: Tensor) -> Tensor:
        if not len(hidden):
            return hidden.new_empty(0, self.vocab_size)
        zeros = torch.zeros(1, len(hidden), dtype=torch.int64, device=hidden.device)
        with self._in_place_of_decoder(lambda *args, **kwargs: self._output_type(last_hidden_state=hidden[None])):
            positions = {"position_ids": zeros} if self.layout.takes_positions else {}
            return self.module(input_ids=zeros, use_cache=False, **positions).logits[0].float().contiguous()

    def read_images(self, tokens: list[int], inputs: Mapping[str, Any], digest: bytes) -> ImageEmbeddings:
        def reach(**given: Any) -> dict[str, Any]:
            with attention.selected(self.configs, attention.SURVEY):
                return self.reach_decoder(lambda *args, **kwargs: kwargs, **given, use_cache=False)

        with torch.inference_mode(), self._features.keyed(digest):
            windows = {call.window for call in self.layout.calls} or {0}
            found = vision.read(reach, tokens, inputs, digest, windows, self.context.ops.device)
        if self.layout.cache_name and (found.blocks or found.extras):
            raise vision.refusal("needs more than their embeddings, and runs on its own attention")
        return found

    def reach_decoder(self, run: Callable[..., Any], **inputs: Any) -> Any:
        """Run the model as far as its decoder, and return what `run` makes of the decoder's arguments."""

        def stop(*args: Any, **kwargs: Any) -> None:
            raise _EarlyExit(run(*args, **kwargs))

        try:
            with self._in_place_of_decoder(stop):
                self.module(**inputs)
        except _EarlyExit as reached:
            return reached.value
        raise AssertionError("the model did not call its decoder")

    @contextmanager
    def _in_place_of_decoder(self, forward: Callable[..., Any]) -> Iterator[None]:
        self._decoder.__dict__["forward"] = forward
        try:
            yield
        finally:
            del self._decoder.__dict__["forward"]

    def _run_paged(self, *args: Any, **kwargs: Any) -> list[Tensor]:
        output, aux_states = self._run_tapped(args, kwargs)
        return [output[0], *aux_states]

    def _run_with_own_cache(self, arguments: Arguments, num_rows: int, state: Any) -> tuple[list[Tensor], Any]:
        args, kwargs = arguments
        name = self.layout.cache_name or ""
        # A mask that was made for the flat batch is of no use to one sequence.
        kwargs = {key: value for key, value in kwargs.items() if key not in (*CACHE_NAMES, "attention_mask")}
        output, aux_states = self._run_tapped(args, kwargs | {name: state, "use_cache": True})
        return [output[0], *aux_states], output[name]

    def _run_tapped(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, list[Tensor]]:
        aux_states: list[Tensor] = []
        with ExitStack() as hooks:
            for tap in self._taps:
                hooks.callback(watch_stream(self._layers, tap, aux_states).remove)
            return self._decode(*args, **kwargs), aux_states


def watch_stream(layers: Any, index: int, seen: list[Tensor]) -> Any:
    """Hook the layers so that a pass appends the input of layer `index`, or the last layer's output, to `seen`."""

    def keep(value: object) -> None:
        seen.append(first_tensor(value).clone())

    if index == len(layers):
        return layers[-1].register_forward_hook(lambda _, args, result: keep(result))
    return layers[index].register_forward_pre_hook(lambda _, *arguments: keep(arguments), with_kwargs=True)


def _inputs(batch: Batch) -> list[Tensor]:
    return [batch.tokens.long()[None], vision.position_ids(batch)]


def _shows_images(batch: Batch) -> bool:
    return any(batch.image_rows()) or bool(vision.blocks_in(batch))
