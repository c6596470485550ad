"""Puts an engine together for a device that runs ahead of the host."""

from outrider.cache import Cache, CacheShape
from outrider.drafters import DrafterPlan
from outrider.drafters.prior import Encoder
from outrider.engine.device import DeviceEngine
from outrider.engine.planner import Planner
from outrider.engine.scheduler import Scheduler
from outrider.engine.verifier import BUCKETS
from outrider.graphs import DeviceRoom, Graphs
from outrider.ops import Ops
from outrider.protocols import Model

NULL_PAGES = 1  # after the pool's, in every cache on a device

_GRAPH_BYTES = 256 << 20  # a generous guess at what the driver holds for the graphs themselves


def runs_on_device(ops: Ops) -> bool:
    """Whether ops are only queued, or are the kernels of a device where they would be."""
    return ops.device.type == "cuda" or ops.name.startswith("triton")


def static_bytes(vocab_size: int, hidden_size: int, intermediate_size: int, max_rows: int, num_taps: int = 3) -> int:
    """About what a device's engine holds beside its weights, its caches and the temporaries of one eager pass."""
    logits_and_pool = min(max_rows, BUCKETS[-1]) * (3 * vocab_size + 3 * intermediate_size + 12 * hidden_size)
    return 4 * (logits_and_pool + 3 * max_rows * num_taps * hidden_size) + _GRAPH_BYTES


def build_engine(
    model: Model,
    ops: Ops,
    shape: CacheShape,
    scheduler: Scheduler,
    planner: Planner,
    drafters: DrafterPlan,
    encoder: Encoder,
    *,
    max_model_len: int,
    max_num_seqs: int,
    enforce_eager: bool = False,
) -> DeviceEngine:
    """For ops that `runs_on_device`. On a GPU it is warmed up."""
    graphs, num_pages = Graphs.on(ops, enforce_eager=enforce_eager), scheduler.pool.num_pages + NULL_PAGES
    most = min(max_num_seqs, scheduler.max_rows)
    room = DeviceRoom(graphs, most, max_model_len, sees_trees=shape.stateful)
    drafter = drafters.build(ops, model, encoder, num_pages, room)
    parts = model, ops, Cache(ops, shape, num_pages), scheduler, drafter, planner, graphs
    engine = DeviceEngine(*parts, max_sequences=most, max_length=max_model_len)
    if ops.device.type == "cuda":
        engine.warm_up()
    return engine
