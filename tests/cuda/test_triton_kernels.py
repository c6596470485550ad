"""Each Triton kernel against its twin: on the GPU if there is one, and otherwise in Triton's interpreter."""

import random
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

pytest.importorskip("triton")

from outrider.batch import PAGE_SIZE, Batch, Segment, Tree, slot_of
from outrider.config import SamplingParams
from outrider.cuda.graphs import Graphs
from outrider.cuda.kernels import TritonOps, matmul, quantized, sampling
from outrider.cuda.self_check import find_fault_at_size, replays_faithfully
from outrider.ops import find_fault, reference, select_ops
from outrider.ops.cpu import packed_bytes
from outrider.ops.devices import lazy_zeros
from outrider.ops.interface import WEIGHT_TYPES, KvHeads, Norm, RowFilters

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
MODES = pytest.mark.parametrize("exact", [False, True], ids=["default", "exact"])
BRANCHES = [-1, 0, 0, 1, 2, 2, 4, 3, 6, 8]

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def triton_ops(exact=False):
    return TritonOps(DEVICE, exact)


def there(value):
    """A copy of tensors, or of a tuple that holds some, on the device."""
    if isinstance(value, torch.Tensor):
        return value.to(DEVICE, copy=True)
    if isinstance(value, Batch):
        return Batch(*map(there, value.tensors), value.segments)
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(there, value))
    return value


def assert_near(result, expected, tolerance):
    """Row by row, so that one wrong row cannot hide among many."""
    errors = (result.cpu().float() - expected).norm(dim=-1)
    assert result.shape == expected.shape and (errors <= tolerance * expected.norm(dim=-1)).all(), errors


def tree(parents):
    return Tree([0] * len(parents), list(parents), [])


def poisoned(num_heads, num_pages, head_dim, dtype=torch.float16):
    shape = num_heads, num_pages, 2, PAGE_SIZE * (head_dim + -head_dim % 16)
    return KvHeads(torch.full(shape, torch.nan, dtype=dtype), head_dim)


def write(kv, slots, keys, values):
    slots = torch.tensor(slots, dtype=torch.int32)
    triton_ops().twin().store(keys, values, Batch.build([(tree([-1]), 0, [0])])._replace(slots=slots), kv)


def scene(sequences, num_kv_heads, head_dim, dtype=torch.float16):
    """From (parents, committed, earlier nodes, floor): a batch, and a cache with NaN wherever no row may look."""
    counts = [-(-(committed + len(parents)) // PAGE_SIZE) for parents, committed, _, _ in sequences]
    free = random.Random(0).sample(range(1, sum(counts) + 2), sum(counts))
    kv, segments = poisoned(num_kv_heads, sum(counts) + 2, head_dim, dtype), []
    for (parents, committed, earlier, floor), count in zip(sequences, counts, strict=True):
        pages, nodes = [free.pop() for _ in range(count)], set(range(earlier, len(parents)))
        for node in reversed(range(1, len(parents))):
            nodes |= {parents[node]} if node in nodes else set()
        slots = [slot_of(pages, offset) for offset in (*range(floor, committed), *(committed + n for n in nodes))]
        write(kv, slots, *torch.randn(2, len(slots), num_kv_heads * head_dim))
        segments.append(Segment(tree(parents), committed, pages, earlier, floor))
    return Batch.build(segments), kv


def chain(length):
    return list(range(-1, length - 1))


def check_attention(ops, batch, kv, num_heads, *options):
    queries = torch.randn(len(batch.tokens), num_heads * kv.head_dim + 8)
    expected = ops.twin().attend(queries[:, :-8], batch, kv, kv.head_dim**-0.5, *options)
    result = ops.attend(there(queries)[:, :-8], there(batch), there(kv), kv.head_dim**-0.5, *there(options))
    assert_near(result, expected, 2e-3 if kv.data.dtype is torch.float16 else 1e-5)


@pytest.mark.parametrize(
    ("weight_type", "exact"), [("bfloat16", False), ("float16", True), ("int8", True), ("int4", True)]
)
def test_the_self_check_passes(weight_type, exact):
    assert find_fault(triton_ops(exact), weight_type) is None


@pytest.mark.parametrize("weight_type", WEIGHT_TYPES if DEVICE.type == "cuda" else ["bfloat16"])
def test_passes_the_self_check_at_working_sizes_and_in_a_graph(weight_type):
    ops = triton_ops()
    assert find_fault_at_size(ops, weight_type) is None
    assert replays_faithfully(ops, weight_type, graphs := Graphs.on(ops)) and len(graphs) == 1


def test_the_interpreter_is_refused_on_a_gpu(monkeypatch):
    monkeypatch.setattr("outrider.cuda.kernels.INTERPRETED", True)
    with pytest.raises(ValueError, match="TRITON_INTERPRET is set"):
        TritonOps(torch.device("cuda", 0), False)


@pytest.mark.parametrize(
    ("weight_type", "exact"), [*((name, True) for name in WEIGHT_TYPES), ("bfloat16", False), ("float16", False)]
)
@pytest.mark.parametrize(
    ("gated", "biased", "normed", "added"), [(1, 1, 1, 1), (0, 1, 0, 0), (0, 0, 0, 1), (0, 0, 1, 0)]
)
def test_linear(weight_type, exact, gated, biased, normed, added, monkeypatch):
    monkeypatch.setattr(quantized, "_PACKED_AT_ONCE", 2000)
    ops, sizes = triton_ops(exact), [35, 35] if gated else [20, 7, 14]
    parts, biases = [torch.randn(size, 200) / 14 for size in sizes], [torch.randn(size) for size in sizes] * biased
    weights, twin_weights = (side.pack(parts, weight_type, biases, bool(gated)) for side in (ops, ops.twin()))
    x, norm = torch.randn(5, 200), Norm(torch.randn(200), 0.1) if normed else None
    add_to = torch.randn(5, weights.num_outputs) if added else None
    expected = ops.twin().linear(x, twin_weights, norm, add_to)
    result = ops.linear(there(x), weights, there(norm), there(add_to))
    assert_near(result, expected, 1e-5 if weight_type == "float32" else 2e-3)
    assert result.dtype is torch.float32 and weights.data.nbytes <= packed_bytes(sum(sizes), 200, weight_type)


@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize("weight_type", WEIGHT_TYPES)
def test_a_row_of_a_linear_layer_ignores_its_company(weight_type):
    ops = triton_ops(exact=True)
    weights = ops.pack([torch.randn(20, 250), torch.randn(20, 250)], weight_type, gated=True)
    x, norm = there(torch.randn(67, 250)), there(Norm(torch.randn(250), 1e-6))
    x[7] = torch.nan
    whole = ops.linear(x, weights, norm)
    assert whole[7].isnan().all()
    for rows in slice(0, 1), slice(66, 67), slice(29, 34):
        assert torch.equal(ops.linear(x[rows].clone(), weights, norm), whole[rows])


@pytest.mark.parametrize(
    ("weight_type", "num_rows", "num_inputs", "num_outputs"),
    [("int8", 130, 64, 70), ("int8", 2, 1100, 9), ("bfloat16", 2, 4200, 9), ("float16", 1, 16, 8200)],
)
def test_linear_layers_that_take_other_tiles(weight_type, num_rows, num_inputs, num_outputs):
    ops, matrix = triton_ops(exact=True), torch.randn(num_outputs, num_inputs)
    x, norm = torch.randn(num_rows, num_inputs), Norm(torch.randn(num_inputs), 1e-6)
    expected = ops.twin().linear(x, ops.twin().pack([matrix], weight_type), norm)
    assert_near(ops.linear(there(x), ops.pack([matrix], weight_type), there(norm)), expected, 5e-3)


def test_a_residual_is_added_whatever_torch_can_fuse(monkeypatch):
    ops, x, add_to = triton_ops(), torch.randn(3, 32), torch.randn(3, 16)
    weights = ops.pack([torch.randn(16, 32)], "bfloat16")
    expected = ops.twin().linear(x, replace(weights, data=weights.data.cpu().float()), None, add_to)

    def refuses(*args, **kwargs):
        raise RuntimeError("mixed types")

    def fuses(sums, a, b, out_dtype, out):
        return out.copy_(sums + a.float() @ b.float())

    def rounds(sums, a, b, out_dtype, out):
        return out.copy_(sums.to(a.dtype) + a @ b)

    for addmm in refuses, fuses, rounds:
        with monkeypatch.context() as patch:
            patch.setattr(torch, "addmm", addmm)
            patch.setattr(matmul, "adds_in_place", matmul.adds_in_place.__wrapped__)
            stream = there(add_to)
            result = ops.linear(there(x), weights, None, stream)
        assert_near(result, expected, 1e-5)
        assert (result is stream) == (addmm is fuses)


@pytest.mark.parametrize("shape", [(7, 3, 24), (2, 5000), (0, 8)])
def test_norm(shape):
    ops, x, norm = triton_ops(), torch.randn(shape), Norm(torch.randn(shape[-1]), 0.3)
    assert_near(ops.norm(there(x), there(norm)), ops.twin().norm(x, norm), 1e-5)


@pytest.mark.parametrize(
    ("num_heads", "head_dim", "dtype", "normed"),
    [(6, 24, torch.float32, True), (4, 64, torch.float16, False), (0, 16, torch.float16, True)],
)
def test_rope_and_store(num_heads, head_dim, dtype, normed):
    ops, kv = triton_ops(), poisoned(2, 4, head_dim, dtype)
    batch = Batch.build([(tree(BRANCHES), 9, [3, 1]), (tree([-1]), 70001, [2] * 5000)])
    frequencies, qkv = torch.rand(head_dim // 2), torch.randn(11, (num_heads + 4) * head_dim)
    qkv[0, -2:] = torch.tensor([1e6, -1e6])
    norms = (Norm(torch.randn(head_dim), 0.2), Norm(torch.randn(head_dim), 0.5)) if normed else None
    angles, written = ops.twin().rope_angles(batch.positions, frequencies, 1.3), there(kv)
    assert_near(ops.rope_angles(there(batch.positions), there(frequencies), 1.3), angles, 1e-5)
    queries = ops.rope_and_store(there(qkv), there(angles), there(norms), there(batch), written)
    assert_near(queries, ops.twin().rope_and_store(qkv, angles, norms, batch, kv), 1e-5)
    torch.testing.assert_close(written.data.cpu(), kv.data, equal_nan=True)


def test_store_and_moves():
    ops, kv = triton_ops(), poisoned(18, 4, 20)
    batch, rows, written = Batch.build([(tree(chain(20)), 10, [3, 1])]), torch.randn(20, 720) * 3e4, there(kv)
    moves = [[(60, 59), (16, 60), (18, 16), (5, 5)], [(0, 0), (25, 22), (26, 25), (0, 0)]]
    for side, cache, place in (ops, written, there), (ops.twin(), kv, lambda value: value):
        side.store(*place(rows).chunk(2, 1), place(batch), cache)
        side.move_paths(place(torch.tensor(moves, dtype=torch.int32)), cache)
        side.move_slots([(59, 33), (33, 2)], cache)
    torch.testing.assert_close(written.data.cpu(), kv.data, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(kv.data[:, 0, 0, 64:84], rows[2, :360].clamp(-65504, 65504).half().view(18, 20))


@pytest.mark.skipif(DEVICE.type == "cuda" and torch.cuda.mem_get_info()[0] < 6e9, reason="needs 6 GB")
def test_a_cache_of_more_values_than_int32_counts():
    ops, num_pages = triton_ops(), 2**22 + 2
    if DEVICE.type == "cpu":
        data = lazy_zeros(num_pages * 1024, huge_pages=False).view(torch.float16).view(1, num_pages, 2, 256)
    else:
        data = torch.empty(1, num_pages, 2, 256, dtype=torch.float16, device=DEVICE)
    kv, values = KvHeads(data, 16), there(torch.randn(1, 16).half().float())
    batch = Batch.build([(tree([-1]), 0, [num_pages - 1])], DEVICE)
    ops.store(values, values, batch, kv)
    assert torch.equal(data[0, -1, 1, :16].float(), values[0])
    assert torch.allclose(ops.attend(values, batch, kv, 1.0, 0), values)


@MODES
@pytest.mark.parametrize("window", [0, 3, 70])
def test_attention_over_prompts_rows_and_trees(exact, window):
    sequences = [(chain(30), 50, 0, 0), ([-1], 290, 0, 0), (BRANCHES, 125, 0, 0), ([-1], 0, 0, 0)]
    check_attention(triton_ops(exact), *scene(sequences, 1, 24), 3, window)


@MODES
def test_attention_with_earlier_nodes_and_floors(exact):
    sequences = [(BRANCHES, 60, 8, 0), (chain(6), 66, 0, 69), ([-1, 0, 0], 80, 1, 70), (chain(4), 3, 3, 0)]
    check_attention(triton_ops(exact), *scene(sequences, 1, 16), 2, 0)


@MODES
def test_attention_in_a_tree_that_spans_tiles_and_blocks(exact):
    parents = [-1, 0, *range(33), 5, 35]  # two interleaved branches, of which only the last rows run in exact mode
    check_attention(triton_ops(exact), *scene([(parents, 20, 31 * exact, 0)], 1, 16, torch.float32), 7, 0)


@MODES
@pytest.mark.parametrize("window", [0, 5])
def test_attention_bidirectional(exact, window):
    check_attention(triton_ops(exact), *scene([(chain(20), 55, 0, 0)], 1, 16), 4, window, True)


@pytest.mark.parametrize(
    ("num_heads", "head_dim", "dtype"), [(4, 80, torch.float32), (2, 512, torch.float16), (140, 8, torch.float16)]
)
def test_attention_with_a_cap_and_sinks(num_heads, head_dim, dtype):
    batch, kv = scene([([-1, 0, 0], 20, 0, 0)], 2, head_dim, dtype)
    check_attention(triton_ops(), batch, kv, num_heads, 0, False, 1.5, torch.randn(num_heads) + 2)


def test_attention_split_over_a_long_context():
    ops = triton_ops()
    ops._num_programs = 16
    check_attention(ops, *scene([([-1, 0, 0], 1100, 0, 0)], 1, 16), 2, 0)


@MODES
def test_attention_in_a_padded_batch(exact):
    batch, kv = scene([([-1, 0, 0], 30, 0, 0), ([-1], 5, 0, 0)], 1, 16)

    def junk(column):
        return torch.cat([column, torch.full((5,), 2**30, dtype=torch.int32)])

    def spaced(column):
        """Empty sequences before, between and after the two real ones."""
        return column[[0, 0, 1, 1, 2, 2, 2]]

    padded = Batch(
        *map(junk, batch[:5]), torch.zeros(6, dtype=torch.int32), *map(spaced, batch[6:9]), junk(batch.pages), []
    )
    ops, queries = triton_ops(exact), torch.cat([torch.randn(4, 32), torch.full((5, 32), torch.nan)])
    result = ops.attend(there(queries), there(padded), there(kv), 0.25, 0)
    assert_near(result[:4], ops.twin().attend(queries[:4], batch, kv, 0.25, 0), 2e-3)
    assert not result[4:].any()


@pytest.mark.parametrize(
    ("dtype", "head_dim", "window"), [(torch.float16, 128, 0), (torch.float16, 16, 40), (torch.float32, 16, 0)]
)
def test_a_node_gets_the_bits_of_plain_decoding(dtype, head_dim, window):
    ops, committed, path = triton_ops(exact=True), 317, [0, 2, 4, 6, 8, 9]
    batch, kv = scene([([-1], 3, 0, 0), (BRANCHES, committed, 0, 0)], 1, head_dim, dtype)
    kv, pages, queries = there(kv), batch.segments[1].pages, there(torch.randn(11, 2 * head_dim))
    in_tree = ops.attend(queries, there(batch), kv, 0.2, window)[1:][path]
    ops.move_slots([(slot_of(pages, committed + a), slot_of(pages, committed + b)) for b, a in enumerate(path)], kv)
    queries = queries[1:][path]
    as_prompt = ops.attend(queries, Batch.build([(tree(chain(6)), committed, pages)], DEVICE), kv, 0.2, window)
    assert torch.equal(in_tree, as_prompt)
    for depth in 1, 5:
        alone = Batch.build([(tree([-1]), committed + depth, pages)], DEVICE)
        assert torch.equal(ops.attend(queries[depth : depth + 1], alone, kv, 0.2, window)[0], in_tree[depth])


def row_filters(params):
    columns = [[getattr(row, name) for row in params] for name in RowFilters._fields]
    types = torch.float32, torch.int32, torch.float32, torch.float32
    return RowFilters(*(torch.tensor(column, dtype=dtype) for column, dtype in zip(columns, types, strict=True)))


def test_every_back_end_samples_the_same_tokens(monkeypatch):
    monkeypatch.setattr(sampling, "_MAX_LANES", 128)
    monkeypatch.delenv("OUTRIDER_OPS", raising=False)
    options = [
        {"temperature": 0},
        {},
        {"top_p": 0.3},
        {"min_p": 0.3, "top_p": 0.8},
        {"temperature": 1e-6},
        {"temperature": 50, "top_k": 1},
        {"temperature": 50, "top_k": 20, "top_p": 0.6},
        {"temperature": 50, "top_k": 150},
        {"temperature": 3, "top_k": 1000, "top_p": 1e-9},
    ]
    params = [SamplingParams(**row) for row in options * 3]
    logits = torch.randn(len(params), 300) * 2
    logits[9:18] = logits[9:18].round().clamp(max=3)  # ties, and zeros of both signs
    logits[18:, ::3], logits[18:, 1::3] = torch.nan, -torch.inf
    keys = [random.Random(row).getrandbits(64) for row in range(len(params))]
    cpu, ops = select_ops("float32"), triton_ops()
    expected = [cpu.sample(logits[row], params[row], keys[row], 1000 * row) for row in range(len(params))]
    rows = (
        logits,
        row_filters(params),
        torch.tensor([*map(reference.signed, keys)]),
        1000 * torch.arange(len(keys)).int(),
    )
    assert ops.twin().sample_rows(*rows).tolist() == expected
    assert ops.sample_rows(*there(rows)).tolist() == expected
    assert ops.sample(there(logits[3]), params[3], keys[3], 3000) == expected[3]


@pytest.mark.parametrize("top_k", [2, 12, 40])
def test_top_k_cuts_exactly(top_k, monkeypatch):
    """The likeliest tokens share a lane, and the luckiest draws fall just inside and just outside the cut."""
    monkeypatch.setattr(sampling, "_MAX_LANES", 16)
    ops, keys, positions = triton_ops(), torch.tensor([5]), torch.tensor([7], dtype=torch.int32)
    luckiest, second = ops.twin().gumbel(keys, positions, torch.arange(200)[None])[0].topk(2).indices.tolist()
    order = [token for token in sorted(range(200), key=lambda token: token % 16) if token not in (luckiest, second)]
    order[top_k - 1 : top_k - 1] = second, luckiest
    logits = torch.empty(200).index_put((torch.tensor(order),), torch.linspace(1, -1, 200))
    assert ops.sample(there(logits), SamplingParams(temperature=1e4, top_k=top_k), 5, 7) == second


def test_sampling_a_whole_vocabulary_and_one_without_a_maximum():
    ops, logits = triton_ops(), torch.randn(5, 20000)
    logits[2], logits[3], logits[4, 9] = torch.nan, -torch.inf, torch.inf
    filters = row_filters([SamplingParams(temperature=temperature, top_p=0.9) for temperature in (0, 1, 1, 0, 1)])
    rows = logits, filters, torch.arange(5), torch.arange(5).int()
    tokens = ops.sample_rows(*there(rows)).tolist()
    assert tokens == ops.twin().sample_rows(*rows).tolist() and tokens[2:] == [-1] * 3


def test_gumbel_noise_is_precise_in_both_tails():
    ops, keys, positions = triton_ops(), torch.tensor([-(2**63), 2**63 - 1, 3]), torch.tensor([0, 2**31 - 2, 9]).int()
    order = ops.twin().gumbel(keys, positions, torch.arange(200_000).expand(3, -1)).argsort(1)
    tokens = torch.cat([order[:, :20], order[:, ::4000], order[:, -20:]], 1).int()
    expected = ops.twin().gumbel(keys, positions, tokens)
    torch.testing.assert_close(ops.gumbel(*there((keys, positions, tokens))).cpu(), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("vocab_size", "count", "piece"), [(4500, 5, 2048), (21, 21, 8), (1, 1, 8)])
def test_top_tokens(vocab_size, count, piece, monkeypatch):
    monkeypatch.setattr(sampling, "_PIECE", piece)
    ops, logits = triton_ops(), torch.randn(3, vocab_size) * 3 - 200
    logits[1], logits[2, 3:], logits[2, 1::2] = (logits[1] + 200).round().clamp(max=0), -torch.inf, torch.nan
    result, expected = ops.top_tokens(there(logits), count), ops.twin().top_tokens(logits, count)
    assert torch.equal(result.tokens.cpu(), expected.tokens)
    torch.testing.assert_close([part.cpu() for part in result[1:]], list(expected[1:]), rtol=0, atol=1e-4)


class NoReading(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in function.tags, function
        assert torch.Tag.dynamic_output_shape not in function.tags, function
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(("weight_type", "exact"), [("bfloat16", False), ("bfloat16", True), ("int8", False)])
def test_a_pass_can_be_captured(weight_type, exact):
    """On a GPU, a graph follows its inputs. Anywhere, no op reads a value on the host."""
    ops, (batch, kv) = triton_ops(exact), there(scene([([-1, 0, 0], 70, 0, 0)], 1, 16))
    qkv, out = ops.pack([torch.randn(64, 32)], weight_type), ops.pack([torch.randn(32, 32)], weight_type)
    x, norm, frequencies = there((torch.randn(3, 32), Norm(torch.ones(32), 1e-6), torch.rand(8)))
    filters, keys = there((row_filters([SamplingParams()] * 3), torch.arange(3)))
    moves = there(torch.tensor([[[0, 1]]], dtype=torch.int32))

    def run():
        angles = ops.rope_angles(batch.positions, frequencies, 1.0)
        queries = ops.rope_and_store(ops.linear(x, qkv, norm), angles, None, batch, kv)
        logits = ops.linear(ops.attend(queries, batch, kv, 0.25, 0), out, add_to=x.clone())
        ops.move_paths(moves, kv)
        luck = ops.gumbel(keys, batch.positions, ops.top_tokens(logits, 2).tokens)
        return torch.cat([logits, luck, ops.sample_rows(logits, filters, keys, batch.positions)[:, None]], 1)

    with NoReading():
        first = run()
    assert first.isfinite().all()
    if DEVICE.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = run()
        x.normal_()
        batch.floors.fill_(40)
        graph.replay()
        torch.testing.assert_close(captured, run(), rtol=1e-3, atol=1e-3)
        assert not torch.allclose(captured, first)
