"""A packed Transformers model, as the engine's `Model`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache

from outrider.batch import Batch, ImageEmbeddings
from outrider.interfaces import AuxHiddenStates, ExpertUse
from outrider.kv_cache import KvCache
from outrider.models.transformers_backend import attention, recurrent_layers, vision
from outrider.models.transformers_backend.context import Context, PassInputs, first_tensor
from outrider.models.transformers_backend.layout import ModelLayout
from outrider.models.transformers_backend.packing import Matmuls
from outrider.models.transformers_backend.recurrent_state import CACHE_NAMES, Arguments, Recurrence, mixer_forward
from outrider.models.transformers_backend.replay import Replayer, lowered
from outrider.ops import PackedLinear
from outrider.ops.cpu import MAX_ROWS


class _EarlyExit(BaseException):
    """Stops the model's `forward` at its call of the decoder, and carries a value out."""

    def __init__(self, value: Any) -> None:
        self.value = value


class TransformersModel:
    """Runs the model's own `forward` in two halves: up to the decoder's end, and from there to the logits.

    So whatever the model does around the decoder, such as scaling embeddings or capping logits, is still done by its
    code.
    """

    experts: ExpertUse | None = None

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
        self._heads: dict[int, Replayer] = {}  # by the number of threads, which a recording fixes
        context.lowers = hasattr(context.ops, "map") and not layout.has_opaque_state
        self._run_decoder: Callable[..., Any] = self._run_paged
        if layout.cache_name:
            self._run_decoder = Recurrence(
                context, self._run_with_own_cache, layout.decoder_inputs, None, layout.row_by_row
            )
        else:
            attention.select(self.configs, attention.PAGED)
            for name in layout.recurrent_modules:
                recurrent_layers.install(module.get_submodule(name), context)
            blank = DynamicCache(config=module.config) if layout.mixers else None
            for name, mixer in layout.mixers.items():
                inner = module.get_submodule(name)
                forward = mixer_forward(inner.forward, mixer, blank)
                inner.forward = Recurrence(context, forward, mixer.inputs, mixer.outputs, layout.row_by_row)

    def detach(self) -> None:
        """Give the modules back their own attention and state."""
        attention.select(self.configs, "eager")
        for name in (*self.layout.recurrent_modules, *self.layout.mixers):
            del self.module.get_submodule(name).forward

    @property
    def head(self) -> PackedLinear:
        forward = self.module.get_output_embeddings().forward
        if not isinstance(forward, Matmuls):
            raise ValueError("the target's LM head is not a plain matrix, so a head cannot share it; use 'lookup'")
        return forward.layers[0]

    @property
    def embedding_scale(self) -> float:
        return float(getattr(self.module.get_input_embeddings(), "embed_scale", 1.0))

    def embed(self, tokens: Tensor) -> Tensor:
        assert self._table is not None
        return nn.functional.embedding(tokens, self._table)

    def forward(self, batch: Batch, cache: KvCache, aux: AuxHiddenStates | None = None) -> Tensor:
        taps, positions, given = aux.layers if aux else (), vision.position_ids(batch), PassInputs.of(batch, cache)
        if (key := (self, taps, positions.shape[:-1], torch.get_num_threads())) not in cache.tapes:
            cache.tapes[key] = Replayer(self.context, partial(self._run_decoder_modules, taps))
        inputs = batch.tokens.long(), positions.movedim(-1, 0)
        hidden, *aux_states = cache.tapes[key](given, inputs, regular=not _shows_images(batch, cache))
        if aux is not None:
            for index, states in enumerate(aux_states):
                aux.states[: len(batch.tokens), index] = states[0]
        return hidden[0]

    def _run_decoder_modules(
        self, taps: tuple[int, ...], given: PassInputs | None, inputs: Sequence[Tensor]
    ) -> list[Tensor]:
        assert given is not None
        context, self._taps, (cache, batch, _, plan) = self.context, taps, given

        def run(*args: Any, **kwargs: Any) -> Any:
            return self._run_decoder(*args, **vision.show(batch, kwargs))

        context.given, context.blocks = given, vision.blocks_in(batch, cache)
        context.calls = attention.bound(self.layout.calls, given)
        context.recurrent_plans = cache.recurrent.layers(plan) if cache.recurrent and plan else iter(())
        positions = {"position_ids": inputs[1].movedim(0, -1)} if self.layout.takes_positions else {}
        try:
            outputs = self.reach_decoder(run, input_ids=inputs[0][None], use_cache=False, **positions)
            assert next(context.calls, None) is None and next(context.recurrent_plans, None) is None
        finally:
            context.given = context.calls = context.recurrent_plans = None
            self._taps = context.blocks = ()
        return list(outputs)

    def final_norm(self, states: Tensor) -> Tensor:
        name = self.layout.final_norm
        with lowered(self.context):
            return (self.module.get_submodule(name)(states[None])[0] if name else states).contiguous()

    def logits(self, hidden: Tensor) -> Tensor:
        if not len(hidden):
            return hidden.new_empty(0, self.vocab_size)
        if (threads := torch.get_num_threads()) not in self._heads:
            self._heads[threads] = Replayer(self.context, self._run_head_modules, MAX_ROWS)
        return self._heads[threads](None, [hidden])[0]

    def _run_head_modules(self, given: PassInputs | None, inputs: Sequence[Tensor]) -> list[Tensor]:
        [hidden] = inputs
        zeros = torch.zeros(1, len(hidden), dtype=torch.int64, device=hidden.device)
        with self._in_place_of_decoder(lambda *args, **kwargs: self.layout.output_type(last_hidden_state=hidden[None])):
            positions = {"position_ids": zeros} if self.layout.takes_positions else {}
            return [self.module(input_ids=zeros, use_cache=False, **positions).logits[0].float().contiguous()]

    def read_images(
        self, tokens: list[int], inputs: Mapping[str, Any], digest: bytes, pause: Callable[[], None]
    ) -> ImageEmbeddings:
        paged = self.configs[0]._attn_implementation if self.configs else ""

        def between_layers(*_: object) -> None:
            stop = self._decoder.__dict__.pop("forward")  # The model must be as it is outside `reach`.
            try:
                with attention.selected(self.configs, paged):
                    pause()
            finally:
                self._decoder.__dict__["forward"] = stop

        def reach(**given: Any) -> dict[str, Any]:
            with attention.selected(self.configs, attention.SURVEY):
                return self.reach_decoder(lambda *args, **kwargs: kwargs, **given, use_cache=False)

        with torch.inference_mode(), self._features.keyed(digest), ExitStack() as hooks:
            for part in vision.encoder_parts(self.module, self._decoder):
                hooks.enter_context(part.register_forward_pre_hook(between_layers))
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

    def _run_with_own_cache(self, arguments: Arguments, state: Any) -> tuple[list[Tensor], Any]:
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


def _shows_images(batch: Batch, cache: KvCache) -> bool:
    return any(batch.image_rows()) or bool(vision.blocks_in(batch, cache))
