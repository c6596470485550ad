"""Where things are in a model and what it needs, found by watching it run."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicCache

from outrider.models.transformers_backend import attention, recurrent_layers
from outrider.models.transformers_backend.attention import AttentionCall, UnsupportedError
from outrider.models.transformers_backend.context import Context, RowAxes, first_tensor, row_axes
from outrider.models.transformers_backend.recurrent_state import CACHE_NAMES, Arguments, Mixer, state_bytes
from outrider.ops.interface import RecurrentSize

_SIZES = (5, 7)  # rows of the two passes whose shapes are compared
NO_RECURRENT_OPS = "has a kind of recurrent layer that we have no kernel for"

_STATE_COPIES = 3  # the committed state, the one after the drafts, and one in the making


@dataclass(frozen=True)
class ModelLayout:
    """How to run a model. Modules are given by name, so a layout found on dummy weights fits the real model."""

    decoder: str  # takes the tokens or their embeddings, and gives the states that the LM head reads
    vocab_size: int
    layers: str | None  # None unless one stream passes from each to the next
    final_norm: str | None
    output_type: Any  # the class of the decoder's result
    input_norms: dict[str, str] = field(default_factory=dict)  # for each module that reads a norm's output, that norm
    calls: tuple[AttentionCall, ...] = ()
    recurrent_modules: tuple[str, ...] = ()  # those that run on our ops
    recurrent: tuple[RecurrentSize, ...] = ()
    mixers: dict[str, Mixer] = field(default_factory=dict)  # recurrent modules that run their own code
    row_by_row: bool = False  # state is continued one token at a time
    # Set if the decoder runs one sequence at a time on its own attention and cache:
    cache_name: str | None = None
    decoder_inputs: RowAxes = field(default_factory=dict)
    takes_positions: bool = True
    request_bytes: int = 0
    slot_bytes: int = 0

    @property
    def has_opaque_state(self) -> bool:
        """Whether the model's own code keeps state, and so runs one sequence at a time."""
        return bool(self.mixers or self.cache_name)


@dataclass
class _Trace:
    """One pass: each module's calls, in the order in which they returned."""

    calls: list[tuple[nn.Module, Arguments, Any]] = field(default_factory=list)
    running: list[tuple[nn.Module, Arguments]] = field(default_factory=list)

    def of(self, module: nn.Module) -> list[tuple[Arguments, Any]]:
        return [(arguments, result) for other, arguments, result in self.calls if other is module]


@contextmanager
def _traced(model: nn.Module) -> Iterator[_Trace]:
    trace = _Trace()

    def enter(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        trace.running.append((module, (args, dict(kwargs))))

    def leave(module: nn.Module, args: tuple[Any, ...], result: Any) -> None:
        trace.calls.append((*trace.running.pop(), result))

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.callback(module.register_forward_pre_hook(enter, with_kwargs=True).remove)
            hooks.callback(module.register_forward_hook(leave).remove)
        yield trace


def some_tokens(count: int) -> Tensor:
    return torch.arange(10, 10 + count)[None]


def find_layout(model: Any, num_layers: int, hidden_size: int) -> ModelLayout:
    """Find the decoder, its layers and its final norm by tracing one pass."""
    with _traced(model) as trace:
        logits = model(input_ids=some_tokens(_SIZES[0]), use_cache=False).logits
    if logits.shape[:-1] != (1, _SIZES[0]):
        raise UnsupportedError("does not give one row of logits for each token")
    names = {module: name for name, module in model.named_modules()}
    called = {module for module, _, _ in trace.calls}
    decoder = model
    while len(inner := _outermost(decoder, lambda m: isinstance(m, PreTrainedModel) and m in called)) == 1:
        decoder = inner[0]
    if decoder is model or len(trace.of(decoder)) != 1:
        raise UnsupportedError("has no decoder apart from its LM head")
    layers, final_norm = _find_stream(decoder, trace, num_layers, hidden_size)
    output_type = type(trace.of(decoder)[0][1])
    input_norms = {names[module]: names[norm] for module, norm in _find_input_norms(trace).items()}
    return ModelLayout(
        names[decoder], logits.shape[-1], names.get(layers), names.get(final_norm), output_type, input_norms
    )


def _find_input_norms(trace: _Trace) -> dict[nn.Module, nn.Module]:
    """For each module whose input is the result of a norm with a gain, or a view of that result, the norm."""
    norms: dict[tuple[int, torch.Size], nn.Module] = {}  # The trace holds every tensor, so no address is used twice.
    found = {}
    for module, (args, kwargs), result in trace.calls:
        if not args or not isinstance(x := args[0], Tensor):
            continue
        if (norm := norms.get((x.data_ptr(), x.shape[-1:]))) is not None:
            found[module] = norm
        gain, alone = module._parameters.get("weight"), len(args) == 1 and not kwargs and not module._modules
        keeps_shape = isinstance(result, Tensor) and result.shape == x.shape and x.ndim in (2, 3)
        if alone and keeps_shape and gain is not None and gain.shape == x.shape[-1:]:
            norms[result.data_ptr(), gain.shape] = module
    return found


def _outermost(root: nn.Module, wanted: Callable[[nn.Module], bool]) -> list[nn.Module]:
    return [found for child in root.children() for found in ([child] if wanted(child) else _outermost(child, wanted))]


def _find_stream(
    decoder: nn.Module, trace: _Trace, num_layers: int, hidden_size: int
) -> tuple[nn.Module | None, nn.Module | None]:
    """The list of layers and the final norm, or two Nones unless one residual stream passes through them."""
    lists = _outermost(decoder, lambda module: isinstance(module, nn.ModuleList) and len(module) == num_layers)
    layers: Any = max(lists, key=lambda modules: len(list(modules.modules())), default=None)
    calls = [trace.of(layer) for layer in layers or ()]
    if not calls or any(len(own) != 1 for own in calls):
        return None, None
    last, final = first_tensor(calls[-1][0][1]), first_tensor(trace.of(decoder)[0][1])
    if any(x.shape != (1, _SIZES[0], hidden_size) for x in (last, *(first_tensor(own[0][0]) for own in calls))):
        return None, None
    if torch.equal(last, final):
        return layers, None
    for module, (args, kwargs), result in trace.calls:
        alone = len(args) == 1 and not kwargs and isinstance(args[0], Tensor) and isinstance(result, Tensor)
        if alone and torch.equal(args[0], last) and torch.equal(result, final):
            return layers, module
    return None, None


class _WatchedCache(DynamicCache):
    """Notes which modules write recurrent state, and can claim to hold tokens that it does not."""

    def __init__(self, config: Any, trace: _Trace, claimed: int = 0) -> None:
        super().__init__(config=config)
        self.writers: dict[nn.Module, set[int]] = {}
        self._trace, self._claimed = trace, claimed

    def get_seq_length(self, *args: Any, **kwargs: Any) -> int:
        return self._claimed

    def update_conv_state(self, states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        self._note(layer_idx)
        return super().update_conv_state(states, layer_idx, *args, **kwargs)

    def update_recurrent_state(self, states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        self._note(layer_idx)
        return super().update_recurrent_state(states, layer_idx, *args, **kwargs)

    def _note(self, index: int) -> None:
        if self._trace.running:
            self.writers.setdefault(self._trace.running[-1][0], set()).add(index)


def cache_keyword(model: Any) -> str:
    output = model(input_ids=some_tokens(_SIZES[0]), use_cache=True)
    if (name := next((name for name in CACHE_NAMES if name in output), None)) is None:
        raise UnsupportedError("keeps no cache between passes")
    return name


def survey_paged(model: Any, context: Context, base: ModelLayout, max_positions: int) -> ModelLayout:
    """The layout for running all sequences in one flat batch on our paged attention, or an `UnsupportedError`."""
    decoder, keyword = model.get_submodule(base.decoder), cache_keyword(model)

    def run(
        positions: list[int], trace: _Trace, claimed: int = 0
    ) -> tuple[Tensor, tuple[AttentionCall, ...], _WatchedCache]:
        cache, logits = _WatchedCache(model.config, trace, claimed), []
        inputs = {"input_ids": some_tokens(len(positions)), "position_ids": torch.tensor([positions]), keyword: cache}
        calls = attention.survey(context, decoder, lambda: logits.append(model(**inputs, use_cache=True).logits[0]))
        return logits[0], calls, cache

    with _traced(decoder) as short:
        logits, calls, cache = run(list(range(_SIZES[0])), short)
    if not calls and not cache.writers:
        raise UnsupportedError("does not use Transformers' attention interface")
    far = max_positions - 1
    if not _same(run(list(range(_SIZES[0])), _Trace(), far - _SIZES[0])[0], logits):
        raise UnsupportedError("takes positions from the length of its cache")
    if not _same(run([*range(_SIZES[0] - 1), far], _Trace())[0][:-1], logits[:-1]):
        raise UnsupportedError("changes a row by how far along the other rows are")
    if not cache.writers:
        return replace(base, calls=calls)
    with _traced(decoder) as long:
        run(list(range(_SIZES[1])), long)
    names = {module: name for name, module in model.named_modules()}
    mixers = {
        names[module]: _mixer(module, cache, short, long) for module in _outermost(decoder, cache.writers.__contains__)
    }
    held = sum(
        state_bytes([vars(layer).get(f"{kind}_states") for kind in ("conv", "recurrent")]) for layer in cache.layers
    )
    return replace(base, calls=calls, mixers=mixers, request_bytes=_STATE_COPIES * held)


def survey_recurrent_ops(model: Any, context: Context, paged: ModelLayout) -> ModelLayout:
    """The layout in which the `mixers` of a paged one run on our recurrent ops, or an `UnsupportedError`."""
    inner = (pair for name in paged.mixers for pair in model.get_submodule(name).named_modules(prefix=name))
    modules = {name: module for name, module in inner if recurrent_layers.has_ops(module)}
    if paged.mixers and not modules:
        raise UnsupportedError(NO_RECURRENT_OPS)
    sizes = context.seen_recurrent = []
    with ExitStack() as undo:
        for module in modules.values():
            recurrent_layers.install(module, context)
            undo.callback(module.__dict__.pop, "forward")
        if modules:
            attention.survey(
                context, model.get_submodule(paged.decoder), lambda: model(input_ids=some_tokens(2), use_cache=False)
            )
    return replace(paged, recurrent_modules=tuple(modules), recurrent=tuple(sizes), mixers={}, request_bytes=0)


def _same(one: Tensor, other: Tensor) -> bool:
    return bool(torch.dist(one, other) <= 1e-5 * other.norm())


def _mixer(module: nn.Module, cache: _WatchedCache, short: _Trace, long: _Trace) -> Mixer:
    if len(short.of(module)) != 1:
        raise UnsupportedError("runs a recurrent module more than once in a pass")
    [(arguments, result)], [(more_arguments, longer_result)] = short.of(module), long.of(module)
    args, kwargs = arguments
    places = [place for place, value in (*enumerate(args), *kwargs.items()) if value is cache]
    if not places:
        raise UnsupportedError("does not hand its cache to the modules that write it")
    layers = sorted({index for inner in module.modules() for index in cache.writers.get(inner, ())})
    inputs, outputs = row_axes(arguments, more_arguments, _SIZES), row_axes(result, longer_result, _SIZES)
    return Mixer(places[0], tuple(layers), inputs, outputs)


def survey_own_cache(model: Any, base: ModelLayout, takes_positions: bool) -> ModelLayout:
    """The layout for running one sequence at a time, on the model's own attention and cache."""
    decoder, keyword, passes = model.get_submodule(base.decoder), cache_keyword(model), []
    for size in _SIZES:
        positions = {"position_ids": torch.arange(size)[None]} if takes_positions else {}
        with _traced(decoder) as trace:
            model(input_ids=some_tokens(size), use_cache=True, **positions)
        [(arguments, output)] = trace.of(decoder)
        passes.append((arguments, state_bytes(output[keyword])))
    (short, held), (long, more_held) = passes
    return replace(
        base,
        cache_name=keyword,
        decoder_inputs=row_axes(short, long, _SIZES),
        takes_positions=takes_positions,
        request_bytes=_STATE_COPIES * held,
        slot_bytes=_STATE_COPIES * max(more_held - held, 0) // (_SIZES[1] - _SIZES[0]),
    )
