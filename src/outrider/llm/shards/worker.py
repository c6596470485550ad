"""A rank that decides nothing: it loads its part, and then does what the leader says."""

import logging
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from outrider.cache import Cache, CacheShape
from outrider.config import EngineOptions
from outrider.llm.shards.drafters import part_of
from outrider.llm.shards.rank import COMMANDS, FRAME_WORDS, TARGET, Rank, cut_of
from outrider.models.blueprint import open_model
from outrider.models.checkpoint import Checkpoint
from outrider.models.draft_source import ModelSource, Source, open_drafter, open_mtp
from outrider.ops import select_ops
from outrider.ops.devices import LOADING, choose_device, using
from outrider.parallel import Crew, wire


class Orders(NamedTuple):
    options: EngineOptions  # with the leader's device, so that no rank settles "auto" by itself
    weight_type: str
    feeds_drafter: bool


def serve(crew: Crew, orders: Orders) -> None:
    logging.getLogger("outrider").setLevel(logging.ERROR)  # the leader has given the same notices
    device = choose_device(crew.device(orders.options.device))
    with using(device, LOADING):
        worker = _Worker(crew, orders, device)
    crew.meet()
    with using(device):
        while worker.obey():
            pass


class _Worker:
    def __init__(self, crew: Crew, orders: Orders, device: torch.device) -> None:
        self._crew, self._options = crew, (options := orders.options)
        checkpoint = Checkpoint.open(options.model, revision=options.revision)
        checkpoint.fetch_weights()
        self._whole = open_model(
            checkpoint,
            options.model_impl,
            trust_remote_code=options.trust_remote_code,
            max_model_len=options.max_model_len,
        )
        cut = cut_of(options, crew.rank, orders.feeds_drafter)
        part, ops = self._whole.part(cut), select_ops(orders.weight_type, device, options.batch_invariant)
        crew.meet()
        self._rank = Rank(crew, options, cut, ops, self._whole.spec.num_layers)
        with self._rank.ops.loading(TARGET) as split_ops:
            self._objects: dict[int, Any] = {TARGET: part.load(split_ops, orders.weight_type)}
        self._shapes: dict[int, CacheShape] = {TARGET: part.cache_shape("float32")}
        self._frame = torch.empty(FRAME_WORDS, dtype=torch.int32)

    def obey(self) -> bool:
        world, rank = self._crew.world, self._rank
        words = world.receive(self._frame, 0).wait(idle=True)
        if (length := int(words[0])) > FRAME_WORDS:
            words = torch.cat([words, world.receive(words.new_empty(length - FRAME_WORDS), 0).wait()])
        index, *arguments = wire.decode(
            words[:length], rank.ops.device, self._objects.__getitem__, lambda rows: rank.team.receive(rows, 0).wait()
        )
        if (name := COMMANDS[index]) == "stop":
            return False
        with torch.inference_mode(hasattr(rank, name)):
            getattr(rank if hasattr(rank, name) else self, name)(*arguments)
        return True

    def load_drafter(self, handle: int, which: wire.Pickled) -> None:
        (name, weight_type), options = which.value, self._options
        source: Source | None
        if name == "mtp":
            source = open_mtp(self._whole, required=True)
        else:
            source = open_drafter(name, self._whole, options.speculation, trust_remote_code=options.trust_remote_code)
        assert source is not None
        part = part_of(source, self._rank.cut)
        with self._rank.ops.loading(handle) as ops:
            if isinstance(part, ModelSource):
                self._objects[handle] = part.blueprint.load(ops, weight_type)
                self._shapes[handle] = part.blueprint.cache_shape("float32")
            else:
                self._objects[handle] = part.load(ops, self._objects[TARGET], weight_type)
                self._shapes[handle] = part.cache_shape(torch.float32)
        self._crew.meet()

    def add_cache(self, handle: int, user: int, size: wire.Pickled) -> None:
        num_pages, dtype = size.value
        ops: Any = self._rank.ops
        self._objects[handle] = Cache(ops, replace(self._shapes[user], dtype=dtype), num_pages)

    def add_images(self, handle: int, images: wire.Pickled) -> None:
        self._objects[handle] = tree_map_only(Tensor, lambda tensor: tensor.to(self._rank.ops.device), images.value)

    def drop(self, handle: int) -> None:
        del self._objects[handle]
        self._shapes.pop(handle, None)

    def send_report(self) -> None:
        self._crew.world.send_object(self._rank.report(self._objects[TARGET]), 0)
