"""A rank other than the leader. It loads its shard, and then runs the leader's commands."""

import logging
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from outrider.config import EngineOptions
from outrider.cuda import select_device_ops
from outrider.distributed import shard_rank
from outrider.distributed.shard_drafters import part_of
from outrider.distributed.shard_rank import COMMANDS, FRAME_WORDS, TARGET, ShardRank, shard_of
from outrider.distributed.worker_group import WorkerGroup
from outrider.kv_cache import CacheShape, KvCache
from outrider.models.checkpoint import Checkpoint
from outrider.models.sources import ModelSource, Source, open_drafter, open_model, open_mtp
from outrider.ops.devices import LOADING, choose_device, uses_cpu_ops, using
from outrider.ops.threads import using_threads


class ShardOptions(NamedTuple):
    options: EngineOptions  # with the leader's device, so that no rank settles "auto", and one rank's threads
    weight_type: str
    feeds_drafter: bool


def serve(worker_group: WorkerGroup, orders: ShardOptions) -> None:
    logging.getLogger("outrider").setLevel(logging.ERROR)  # the leader has given the same notices
    device = choose_device(worker_group.device(orders.options.device))
    with using_threads(orders.options.threads or torch.get_num_threads()):
        with using(device, LOADING):
            worker = _Worker(worker_group, orders, device)
        worker_group.barrier()
        with using(device):
            while worker.run_next_command():
                pass


class _Worker:
    def __init__(self, worker_group: WorkerGroup, orders: ShardOptions, device: torch.device) -> None:
        self._worker_group, self._options = worker_group, (options := orders.options)
        checkpoint = Checkpoint.of(options)
        checkpoint.fetch_weights()
        self._whole = open_model(
            checkpoint,
            options.model_impl,
            trust_remote_code=options.trust_remote_code,
            max_model_len=options.max_model_len,
            on_cpu=uses_cpu_ops(device),
        )
        shard = shard_of(options, worker_group.rank, orders.feeds_drafter)
        part, ops = self._whole.for_shard(shard), select_device_ops(orders.weight_type, device, options.batch_invariant)
        worker_group.barrier()
        self._rank = ShardRank(worker_group, options, shard, ops, self._whole.spec.num_layers)
        with self._rank.ops.loading(TARGET) as split_ops:
            self._objects: dict[int, Any] = {TARGET: part.load(split_ops, orders.weight_type)}
        self._shapes: dict[int, CacheShape] = {TARGET: part.cache_shape("float32")}
        self._frame = torch.empty(FRAME_WORDS, dtype=torch.int32)

    def run_next_command(self) -> bool:
        world, rank = self._worker_group.world, self._rank
        words = world.receive(self._frame, 0).wait(idle=True)
        if (length := int(words[0])) > FRAME_WORDS:
            words = torch.cat([words, world.receive(words.new_empty(length - FRAME_WORDS), 0).wait()])
        index, *arguments = shard_rank.decode_command(
            words[:length],
            rank.ops.device,
            self._objects.__getitem__,
            lambda rows: rank.tp_group.receive(rows, 0).wait(),
        )
        if (name := COMMANDS[index]) == "stop":
            return False
        with torch.inference_mode(hasattr(rank, name)):
            getattr(rank if hasattr(rank, name) else self, name)(*arguments)
        return True

    def load_drafter(self, handle: int, which: shard_rank.Pickled) -> None:
        (name, weight_type), options = which.value, self._options
        source: Source | None
        if name == "mtp":
            source = open_mtp(self._whole, required=True)
        else:
            source = open_drafter(name, self._whole, options.speculation, trust_remote_code=options.trust_remote_code)
        assert source is not None
        part = part_of(source, self._rank.shard)
        with self._rank.ops.loading(handle) as ops:
            if isinstance(part, ModelSource):
                self._objects[handle] = part.loader.load(ops, weight_type)
                self._shapes[handle] = part.loader.cache_shape("float32")
            else:
                self._objects[handle] = part.load(ops, self._objects[TARGET], weight_type)
                self._shapes[handle] = part.cache_shape(torch.float32)
        self._worker_group.barrier()

    def add_cache(self, handle: int, user: int, size: shard_rank.Pickled) -> None:
        num_pages, dtype = size.value
        ops: Any = self._rank.ops
        self._objects[handle] = KvCache(ops, replace(self._shapes[user], dtype=dtype), num_pages)

    def add_images(self, handle: int, images: shard_rank.Pickled) -> None:
        self._objects[handle] = tree_map_only(Tensor, lambda tensor: tensor.to(self._rank.ops.device), images.value)

    def drop(self, handle: int) -> None:
        del self._objects[handle]
        self._shapes.pop(handle, None)

    def send_stats(self) -> None:
        self._worker_group.world.send_object(self._rank.stats(self._objects[TARGET]), 0)
