"""A kernel set against its torch twin. A test file imports the classes and `repeatable`, and supplies `ops`."""

import math
import random
from contextlib import contextmanager
from typing import NamedTuple

import pytest
import torch
from scipy.linalg import hadamard
from torch.testing import assert_close

from outrider.batch import PAGE_SIZE, Batch, Tree, slot_of
from outrider.ops import KvHeads, Norm, find_fault, kernel_sets
from outrider.ops.interface import FLOAT_TYPES, WEIGHT_TYPES, slot_size
from outrider.ops.reference import ReferenceOps

NAN, INF = math.nan, math.inf
# The core subset runs the fastest set only. The BF16 set is the VNNI set's own code, with one more matmul.
KERNEL_SETS = [
    pytest.param(name, marks=[pytest.mark.slow] if place else [])
    for place, name in enumerate(kernel_sets())
    if name != "avx512-vnni" or "avx512-bf16" not in kernel_sets()
]

each_weight_type = pytest.mark.parametrize("weight_type", WEIGHT_TYPES)
each_kv_type = pytest.mark.parametrize("kv_type", [torch.float16, torch.float32], ids=["kv16", "kv32"])


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def repeatable():
    """Fixed seeds, one thread, and NaN in `torch.empty`, so that an output nobody wrote cannot be right by luck."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    with torch.random.fork_rng([]), threads(1):
        torch.manual_seed(0)
        yield
    torch.set_deterministic_debug_mode(before)


def assert_same_bits(actual, expected, case=None):
    assert actual.shape == expected.shape, case
    assert torch.equal(actual.contiguous().view(torch.uint8), expected.contiguous().view(torch.uint8)), case


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


class Layer:
    """A random linear layer and its input, which any back end can run."""

    def __init__(self, num_rows, num_inputs, sizes, features=""):
        self.x = torch.randn(num_rows, num_inputs) * (3 if "norm" in features else 1)
        self.parts = [torch.randn(size, num_inputs) / num_inputs**0.5 for size in sizes]
        self.gated = "gated" in features
        self.biases = [torch.randn(size) for size in sizes] if "bias" in features else []
        self.norm = Norm(torch.rand(num_inputs) + 0.5, 0.1) if "norm" in features else None
        num_outputs = sizes[0] if self.gated else sum(sizes)
        self.add_to = torch.randn(num_rows, num_outputs) if "add" in features else None

    def on(self, ops, weight_type):
        """A function from a slice of the rows to their outputs."""
        weights = ops.pack(self.parts, weight_type, self.biases, self.gated)

        def run(rows=slice(None)):
            return ops.linear(
                self.x[rows], weights, self.norm, None if self.add_to is None else self.add_to[rows].clone()
            )

        return run


def assert_matches_twin(ops, layer, weight_type):
    actual, expected = layer.on(ops, weight_type)(), layer.on(ops.twin(), weight_type)()
    if weight_type not in FLOAT_TYPES or (weight_type == "bfloat16" and layer.norm):
        # An input on the edge between two steps may round either way, which moves its row or its column a little.
        assert torch.isclose(actual, expected, rtol=2e-5, atol=2e-5).float().mean() > 0.85
        assert_close(actual, expected, rtol=0.01, atol=0.01)
    else:
        assert_close(actual, expected, rtol=2e-5, atol=2e-5)


class TestLinear:
    @each_weight_type
    @pytest.mark.parametrize(
        ("num_inputs", "sizes", "features"),
        [
            (1, [1], ""),
            (64, [64], ""),
            (63, [65], "add"),
            (65, [15], "norm"),
            (200, [70, 9, 50], "bias"),
            (128, [32, 32], "gated"),
            (100, [37, 37], "gated norm bias add"),
        ],
        ids=str,
    )
    def test_matches_the_twin(self, ops, weight_type, num_inputs, sizes, features):
        assert_matches_twin(ops, Layer(19, num_inputs, sizes, features), weight_type)

    @pytest.mark.parametrize("weight_type", ["float32", "bfloat16"])
    def test_long_rows_are_cut_into_smaller_chunks(self, ops, weight_type):
        assert_matches_twin(ops, Layer(90, 3000, [3], "add"), weight_type)

    @each_weight_type
    @pytest.mark.parametrize("source_type", [torch.bfloat16, torch.float16, torch.float64], ids=str)
    def test_packing_sees_values_not_their_type_or_strides(self, ops, weight_type, source_type):
        source = torch.randn(70, 21).to(source_type).T
        expected = ops.pack([source.float().contiguous()], weight_type)
        assert_same_bits(ops.pack([source], weight_type).data, expected.data)

    @pytest.mark.parametrize("weight_type", ["bfloat16", "float16"])
    def test_weights_round_to_the_nearest_even(self, ops, weight_type):
        dtype = FLOAT_TYPES[weight_type]
        first, last = torch.tensor([2**-24, 60000.0]).to(dtype).view(torch.int16).tolist()
        bits = torch.arange(first, last, 37, dtype=torch.int16)
        below, above = bits.view(dtype).float(), (bits + 1).view(dtype).float()
        tie = (below + above) / 2
        values = torch.cat([below, tie, -tie, tie.nextafter(below), tie.nextafter(above)])
        out = ops.linear(torch.ones(1, 1), ops.pack([values[:, None]], weight_type))
        assert torch.equal(out[0], values.to(dtype).float())

    @each_weight_type
    def test_a_row_has_the_same_bits_among_any_number_of_rows(self, ops, weight_type):
        layer = Layer(200, 70, [20, 20], "gated norm bias add")
        assert_matches_twin(ops, layer, weight_type)
        run = layer.on(ops, weight_type)
        expected = run()
        for count in [*range(1, 65), 95, 96, 97]:
            rows = slice(count, 2 * count)
            assert_same_bits(run(rows), expected[rows], f"{count} rows")

    @each_weight_type
    def test_threads_change_no_bit(self, ops, weight_type):
        layer = Layer(17, 70, [200, 100], "norm bias add")
        expected = layer.on(ops, weight_type)()
        for count in (2, 3, 7):
            with threads(count):
                assert_same_bits(layer.on(ops, weight_type)(), expected, f"{count} threads")

    @each_weight_type
    def test_a_broken_row_shows_and_leaves_its_neighbours_alone(self, ops, weight_type):
        layer = Layer(18, 100, [20])
        run = layer.on(ops, weight_type)
        expected = run()
        layer.x[1::4, 3], layer.x[3::4, 99] = NAN, INF
        assert not run()[1::2].isfinite().any()
        assert_same_bits(run()[::2], expected[::2])

    @each_weight_type
    def test_zeros_give_zeros(self, ops, weight_type):
        layer = Layer(8, 100, [20], "norm")
        layer.x[0], layer.parts[0][0] = 0, 0
        out = layer.on(ops, weight_type)()
        assert not out[0].any() and not out[:, 0].any()

    @pytest.mark.parametrize("shape", [(1, 5), (1, 3, 2, 64), (70, 1000)], ids=str)
    def test_a_norm_by_itself_matches_the_twin(self, ops, shape):
        x, norm = torch.randn(shape), Norm(torch.randn(shape[-1]), 0.1)
        assert_close(ops.norm(x, norm), ops.twin().norm(x, norm))

    def test_swiglu_holds_for_large_gates(self, ops):
        layer = Layer(41, 1, [1, 1], "gated")
        layer.x, layer.parts = torch.linspace(-200, 200, 41)[:, None], [torch.ones(1, 1)] * 2
        assert_matches_twin(ops, layer, "float32")

    @pytest.mark.parametrize("outlier", [1, 100])
    @pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
    def test_int8_is_near_the_unquantised_product(self, ops, outlier, scale):
        layer = Layer(8, 256, [64])
        layer.x[:, 5::64] *= outlier
        layer.x *= scale
        assert relative_error(layer.on(ops, "int8")(), layer.x @ layer.parts[0].T) < 0.025

    @pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
    def test_int4_is_nearer_than_a_grid_without_search(self, ops, scale):
        """Sixteen even levels that are fixed for all groups leave a normal weight an error of 0.107 at best."""
        layer = Layer(32, 256, [256])
        layer.parts[0] *= scale
        assert 0.05 < relative_error(layer.on(ops, "int4")(), layer.x @ layer.parts[0].T) < 0.1

    @pytest.mark.parametrize(("weight_type", "most"), [("int8", 0.018), ("int4", 0.1)])
    def test_keeps_small_columns_whose_inputs_are_large(self, ops, weight_type, most):
        layer = Layer(32, 256, [256])
        layer.x[:, 5::32] *= 8
        layer.parts[0][:, 5::32] /= 8
        assert relative_error(layer.on(ops, weight_type)(), layer.x @ layer.parts[0].T) < most

    def test_int4_does_not_enlarge_a_column_that_the_last_part_lacks(self, ops):
        layer = Layer(32, 256, [256, 64])
        layer.parts[1][:, ::4] = 0
        assert relative_error(layer.on(ops, "int4")()[:, :256], layer.x @ layer.parts[0].T) < 0.1

    @pytest.mark.parametrize(("weight_type", "most"), [("int8", 0.04), ("int4", 0.1)])
    def test_integer_sums_never_overflow(self, ops, weight_type, most):
        """The largest sum is a group times itself, so try the rotated groups that strain each limit on the step."""
        index = torch.arange(64)
        flat = [index < count for count in (1, 2, 3, 4, 7, 8, 16, 31, 32, 33, 63, 64)]
        one_lane = [(index & 2 == bit) & (index < count) for bit in (0, 2) for count in (4, 8, 16, 64)]
        groups = [mask.float() for mask in flat + one_lane]
        # Nearly every value rounds away from zero, on a grid whose step is just below a power of two.
        for bit in (0, 2):
            groups.append(torch.where(index == bit, 30.0, 31.51) * (index & 2 == bit))
        groups += [group * (torch.randint(2, (64,)) * 2 - 1) for group in groups]
        rotated = torch.stack(groups + [-group for group in groups])
        x = rotated @ torch.tensor(hadamard(64), dtype=torch.float32) / 64
        lengths = x.norm(dim=1)
        weights = ops.pack([x, torch.ones(1, 64)], weight_type)  # the last part leaves nothing to balance
        error = ops.linear(x, weights)[:, :-1] - x @ x.T
        assert (error.abs() / lengths.outer(lengths)).max() < most

    @each_weight_type
    def test_passes_the_self_check(self, ops, weight_type):
        assert find_fault(ops, weight_type) is None


def poisoned_cache(num_heads, num_pages, head_dim, kv_type):
    shape = num_heads, 2, num_pages, PAGE_SIZE * slot_size(head_dim, kv_type)
    poison = -1 if kv_type == torch.int8 else NAN  # Four such bytes are a NaN too.
    return KvHeads(torch.full(shape, poison, dtype=kv_type).transpose(1, 2), head_dim)


def copy_of(kv):
    return KvHeads(kv.data.clone(), kv.head_dim)


def tree_of(parents):
    return Tree([0] * len(parents), parents, [])


def chain(size):
    return Tree.chain([0] * size)


def random_tree(size, seed):
    """Half of the nodes continue the one before, which makes deep paths that leave the first branch."""
    rng = random.Random(seed)
    return tree_of([-1] + [rng.choice([node - 1, rng.randrange(node)]) for node in range(1, size)])


class Heads(NamedTuple):
    queries: int
    kv: int
    size: int

    def __str__(self):
        return f"{self.queries}q-{self.kv}kv-{self.size}"


each_head_shape = pytest.mark.parametrize(
    "heads", [Heads(2, 2, 16), Heads(6, 2, 24), Heads(3, 1, 64), Heads(2, 1, 80), Heads(7, 1, 128)], ids=str
)


class Sequences:
    """Trees after committed tokens, on scattered pages. Every slot that no token has filled holds NaN."""

    def __init__(self, ops, heads, kv_type, trees_and_committed):
        self.ops, self.heads = ops, heads
        counts = [-(-(len(tree) + committed) // PAGE_SIZE) for tree, committed in trees_and_committed]
        tables = torch.randperm(sum(counts) + 2).split([*counts, 2])
        self.sequences = [(*pair, table.tolist()) for pair, table in zip(trees_and_committed, tables, strict=False)]
        self.kv = poisoned_cache(heads.kv, sum(counts) + 2, heads.size, kv_type)
        self.frequencies = 100 ** -torch.linspace(0, 1, heads.size // 2)
        twin = ops.twin() if kv_type == torch.int8 else ReferenceOps()
        for _, committed, pages in self.sequences:
            if committed:
                self.store(twin, self.rows(committed), Batch.build([(chain(committed), 0, pages)]), self.kv)
        self.batch = Batch.build(self.sequences)
        self.qkv = self.rows(len(self.batch.tokens))

    def rows(self, count):
        return torch.randn(count, (self.heads.queries + 2 * self.heads.kv) * self.heads.size)

    def store(self, ops, qkv, batch, kv, norms=None):
        return ops.rope_and_store(
            qkv.clone(), ops.rope_angles(batch.positions, self.frequencies, 1.0), norms, batch, kv
        )

    def run(self, qkv, batch, kv, window):
        return self.ops.attend(self.store(self.ops, qkv, batch, kv), batch, kv, self.heads.size**-0.5, window)


class TestCache:
    @pytest.mark.parametrize("factor", [1, 1.3])
    def test_rope_angles_match_the_twin(self, ops, factor):
        arguments = torch.tensor([0, 1, 17, 4095, 1_000_000]).int(), 1e6 ** -torch.linspace(0, 1, 13), factor
        assert_close(ops.rope_angles(*arguments), ops.twin().rope_angles(*arguments), rtol=0, atol=5e-7)

    @each_kv_type
    @pytest.mark.parametrize("normed", [False, True], ids=["plain", "normed"])
    @pytest.mark.parametrize("head_dim", [2, 16, 24, 64, 80, 128, 256])
    def test_rope_and_store_fills_its_slots_and_no_others(self, ops, kv_type, normed, head_dim):
        case = Sequences(ops, Heads(4, 2, head_dim), kv_type, [(random_tree(9, 0), 11), (chain(3), 0)])
        norms = tuple(Norm(torch.rand(head_dim) + 0.5, 0.1) for _ in range(2)) if normed else None
        expected = copy_of(case.kv)
        queries = case.store(ops, case.qkv, case.batch, case.kv, norms)
        assert_close(queries, case.store(ops.twin(), case.qkv, case.batch, expected, norms))
        if head_dim % 16:  # the padding after a value may be zeroed
            case.kv.data[expected.data.isnan() & (case.kv.data == 0)] = NAN
        assert_close(case.kv.data, expected.data, equal_nan=True)

    @each_kv_type
    @pytest.mark.parametrize(("num_heads", "head_dim"), [(2, 7), (5, 48), (1, 512)])
    def test_store_takes_rows_that_lie_apart(self, ops, kv_type, num_heads, head_dim):
        batch = Batch.build([(random_tree(9, 0), 11, [2, 0]), (chain(3), 0, [3])])
        keys, _, values = torch.randn(12, 3 * num_heads * head_dim).chunk(3, dim=1)
        kv = KvHeads(poisoned_cache(num_heads, 4, head_dim, kv_type).data.zero_(), head_dim)
        ops.twin().store(keys, values, batch, expected := copy_of(kv))
        ops.store(keys, values.contiguous(), batch, kv)
        assert_same_bits(kv.data, expected.data)

    def test_a_16_bit_cache_saturates(self, ops):
        case = Sequences(ops, Heads(1, 1, 16), torch.float16, [(chain(16), 0)])
        case.store(ops, case.qkv.sign() * 1e9, case.batch, case.kv)
        assert (case.kv.data[:, case.batch.pages.long()].abs() == 65504).all()

    @each_kv_type
    @pytest.mark.parametrize("head_dim", [24, 64])
    @pytest.mark.parametrize("num_threads", [1, 3])
    def test_moves_apply_in_order(self, ops, kv_type, head_dim, num_threads):
        kv = poisoned_cache(5, 3, head_dim, kv_type)
        everything = Batch.build([(chain(48), 0, [0, 1, 2])])
        ops.twin().rope_and_store(torch.randn(48, 15 * head_dim), torch.randn(48, head_dim), None, everything, kv)
        expected, moves = copy_of(kv), [(17, 15), (18, 17), (47, 18), (3, 3), (15, 0), (0, 47)]
        ops.twin().move_slots(moves, expected)
        with threads(num_threads):
            ops.move_slots([], kv)
            ops.move_slots(moves, kv)
        assert_same_bits(kv.data, expected.data)


class TestAttention:
    @each_kv_type
    @each_head_shape
    @pytest.mark.parametrize("window", [0, 1, 5, 21])
    def test_matches_the_twin(self, ops, kv_type, heads, window):
        trees = [(chain(1), 0), (chain(18), 0), (random_tree(13, 1), 26), (tree_of([-1, 0, 0, 0]), 15), (chain(1), 79)]
        case = Sequences(ops, heads, kv_type, trees)
        arguments = case.store(ops, case.qkv, case.batch, case.kv), case.batch, case.kv, heads.size**-0.5, window
        assert_close(ops.attend(*arguments), ops.twin().attend(*arguments))

    @pytest.mark.parametrize("window", [0, 4])
    @pytest.mark.parametrize("bidirectional", [False, True])
    def test_floors_and_blocks_match_the_twin(self, ops, window, bidirectional):
        case = Sequences(ops, Heads(6, 2, 24), torch.float16, [(chain(7), 0), (chain(9), 30), (chain(1), 17)])
        queries = case.store(ops, case.qkv, case.batch, case.kv)
        batch = Batch.build(
            [(*sequence, 0, floor) for sequence, floor in zip(case.sequences, (0, 19, 17), strict=True)]
        )
        case.kv.data[:, case.sequences[1][2][0]] = NAN
        arguments = queries, batch, case.kv, 0.2, window, bidirectional
        assert_close(ops.attend(*arguments), ops.twin().attend(*arguments))

    def test_a_tree_grown_over_two_passes_has_the_bits_of_one(self, ops):
        case = Sequences(ops, Heads(6, 2, 24), torch.float16, [(random_tree(13, 1), 26), (random_tree(6, 2), 3)])
        whole = case.run(case.qkv, case.batch, case.kv, 0)
        later, rows = Batch.build([(*case.sequences[0], 8), (*case.sequences[1], 1)]), [*range(8, 13), *range(14, 19)]
        assert_same_bits(case.run(case.qkv[rows], later, case.kv, 0), whole[rows])

    @pytest.mark.parametrize(("cap", "has_sinks"), [(2.0, False), (0.0, True), (50.0, True)])
    def test_caps_and_sinks_match_the_twin(self, ops, cap, has_sinks):
        case = Sequences(ops, Heads(6, 2, 24), torch.float16, [(random_tree(13, 1), 26), (chain(2), 0)])
        sinks = torch.tensor([-90.0, -1, 0, 2, 9, 90]) if has_sinks else None
        arguments = case.store(ops, case.qkv, case.batch, case.kv), case.batch, case.kv, 0.7, 9
        changed = ops.attend(*arguments, False, cap, sinks)
        assert_close(changed, ops.twin().attend(*arguments, False, cap, sinks), rtol=0, atol=5e-5)
        assert relative_error(changed, ops.attend(*arguments)) > 0.1

    def test_a_row_before_the_floor_sees_itself(self, ops):
        case = Sequences(ops, Heads(2, 1, 16), torch.float32, [(chain(5), 1)])
        queries, batch = case.store(ops, case.qkv, case.batch, case.kv), Batch.build([(*case.sequences[0], 0, 4)])
        attended = ops.attend(queries, batch, case.kv, 0.2, 0)
        assert_close(attended, ops.twin().attend(queries, batch, case.kv, 0.2, 0))
        assert_close(attended[:3, :16], case.qkv[:3, -16:])

    def test_the_widest_head_with_scores_far_apart(self, ops):
        case = Sequences(ops, Heads(6, 1, 512), torch.float16, [(random_tree(5, 0), 30)])
        arguments = case.store(ops, case.qkv, case.batch, case.kv), case.batch, case.kv, 2.0, 0
        assert_close(ops.attend(*arguments), ops.twin().attend(*arguments), rtol=0, atol=2e-4)

    @each_kv_type
    @pytest.mark.parametrize("heads", [Heads(1, 1, 80), Heads(4, 1, 24)], ids=str)
    @pytest.mark.parametrize(("committed", "window"), [(0, 0), (13, 0), (45, 0), (13, 3), (45, 20)])
    def test_a_node_has_the_bits_of_plain_decoding(self, ops, kv_type, heads, committed, window):
        case = Sequences(ops, heads, kv_type, [(chain(2), 5), (random_tree(24, committed + window), committed)])
        assert_nodes_decode_alike(case, window)

    @pytest.mark.parametrize("window", [0, 19])
    def test_chunks_of_a_prompt_have_the_bits_of_the_whole(self, ops, window):
        case = Sequences(ops, Heads(8, 8, 16), torch.float16, [(chain(110), 0)])
        whole = case.run(case.qkv, case.batch, copy_of(case.kv), window)
        start = 0
        for chunk in case.qkv.split([1, 15, 17, 2, 75]):
            batch = Batch.build([(chain(len(chunk)), start, case.sequences[0][2])])
            assert_same_bits(case.run(chunk, batch, case.kv, window), whole[start : start + len(chunk)], start)
            start += len(chunk)

    def test_an_accepted_path_leaves_the_cache_of_plain_decoding(self, ops):
        case = Sequences(ops, Heads(2, 2, 24), torch.float16, [(tree_of([-1, 0, 0, 1, 2, 4]), 13)])
        pages, path, plain = case.sequences[0][2], [0, 2, 4, 5], copy_of(case.kv)
        case.store(ops, case.qkv, case.batch, case.kv)
        ops.move_slots([(slot_of(pages, 13 + row), slot_of(pages, 13 + i)) for i, row in enumerate(path)], case.kv)
        case.store(ops, case.qkv[path], Batch.build([(chain(4), 13, pages)]), plain)
        row, following = case.rows(1), Batch.build([(chain(1), 17, pages)])
        assert_same_bits(case.run(row, following, case.kv, 0), case.run(row, following, plain, 0))

    def test_a_broken_branch_leaves_the_others_alone(self, ops):
        case = Sequences(ops, Heads(1, 1, 16), torch.float32, [(tree_of([-1, 0, 0, 1, 2, 4]), 13)])
        expected = case.run(case.qkv, case.batch, case.kv, 0)
        case.qkv[[1, 3]] = NAN
        assert_same_bits(case.run(case.qkv, case.batch, case.kv, 0)[[0, 2, 4, 5]], expected[[0, 2, 4, 5]])

    def test_threads_change_no_bit(self, ops):
        case = Sequences(ops, Heads(8, 4, 16), torch.float16, [(random_tree(9, seed), 7 * seed) for seed in range(4)])
        expected = case.run(case.qkv, case.batch, copy_of(case.kv), 0)
        for count in (2, 3, 7):
            with threads(count):
                assert_same_bits(case.run(case.qkv, case.batch, copy_of(case.kv), 0), expected, f"{count} threads")


def assert_nodes_decode_alike(case, window):
    """The last sequence's nodes have the bits of plain decoding."""
    tree, committed, pages = case.sequences[-1]
    rows, together = case.qkv[-len(tree) :], case.run(case.qkv, case.batch, copy_of(case.kv), window)[-len(tree) :]

    def decode(node, depth):
        alone = case.run(rows[[node]], Batch.build([(chain(1), committed + depth, pages)]), case.kv, window)
        assert_same_bits(together[node], alone[0], f"node {node}")
        for child in range(len(tree)):
            if tree.parents[child] == node:
                decode(child, depth + 1)

    decode(0, 0)


class TestLongContexts:
    """The CPU's attention works in blocks of 1,024 positions, and may have an int8 cache."""

    @pytest.mark.parametrize("kv_type", [torch.float16, torch.int8], ids=str)
    @pytest.mark.parametrize(("committed", "window"), [(1020, 0), (1023, 3), (2050, 1030)])
    def test_trees_across_blocks_match_the_twin_and_plain_decoding(self, ops, kv_type, committed, window):
        case = Sequences(ops, Heads(2, 1, 24), kv_type, [(chain(2), 5), (random_tree(9, committed), committed)])
        kv = copy_of(case.kv)
        arguments = case.store(ops, case.qkv, case.batch, kv), case.batch, kv, 0.4, window, False, 0.0, torch.randn(2)
        with threads(1):
            attended = ops.attend(*arguments)
        assert relative_error(attended, ops.twin().attend(*arguments)) < (2e-3 if kv_type == torch.int8 else 1e-5)
        with threads(3):  # Now each block is an item of its own.
            assert_same_bits(ops.attend(*arguments), attended)
        assert_nodes_decode_alike(case, window)

    @pytest.mark.parametrize("heads", [Heads(2, 2, 16), Heads(7, 1, 64), Heads(2, 1, 80), Heads(3, 1, 576)], ids=str)
    def test_int8_is_close_to_float32_and_keeps_the_bits_of_plain_decoding(self, ops, heads):
        results = []
        for kv_type in (torch.float32, torch.int8):
            torch.manual_seed(0)
            case = Sequences(ops, heads, kv_type, [(chain(18), 0), (random_tree(10, 1), 29)])
            results.append(case.run(case.qkv, case.batch, copy_of(case.kv), 0))
        assert 0 < relative_error(*results) < 0.03
        assert_nodes_decode_alike(case, 0)

    @pytest.mark.parametrize("head_dim", [24, 128])
    def test_int8_slots_move_with_their_scales(self, ops, head_dim):
        case = Sequences(ops, Heads(2, 2, head_dim), torch.int8, [(chain(1), 47)])
        expected, moves = copy_of(case.kv), [(17, 15), (18, 17), (47, 18), (3, 3), (15, 0), (0, 47)]
        ops.twin().move_slots(moves, expected)
        ops.move_slots(moves, case.kv)
        assert torch.equal(case.kv.data, expected.data)


class Filters(NamedTuple):
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    def __str__(self):
        return ",".join(
            f"{name}={value}" for name, value in self._asdict().items() if value != self._field_defaults[name]
        )


def draws(ops, logits, filters, count):
    return [ops.sample(logits, filters, 2**64 - 1 - draw % 7, draw) for draw in range(count)]


class TestSampling:
    @pytest.mark.parametrize(
        "filters",
        [
            Filters(0),
            Filters(1e-7),
            Filters(0.7),
            Filters(50, top_k=5),
            Filters(top_k=10**12),
            Filters(top_k=300, top_p=0.95),
            Filters(top_p=0.8),
            Filters(top_p=1e-9),
            Filters(min_p=0.1),
            Filters(1.5, 40, 0.9, 0.02),
        ],
        ids=str,
    )
    def test_matches_the_twin(self, ops, filters):
        for vocab_size in (1, 3, 17, 1001):
            logits = torch.randn(vocab_size) * 2
            logits[1::7], logits[2::11] = -INF, NAN
            for shifted in (logits, logits - 20):  # the second lies below any zeros of padding
                assert draws(ops, shifted, filters, 15) == draws(ops.twin(), shifted, filters, 15)

    def test_matches_the_twin_on_a_large_vocabulary(self, ops):
        logits = torch.randn(70_001) * 2
        for filters in (Filters(), Filters(top_p=0.95)):
            assert draws(ops, logits, filters, 3) == draws(ops.twin(), logits, filters, 3)

    @pytest.mark.parametrize(
        ("filters", "kept"),
        [
            (Filters(0), {2}),
            (Filters(1e-7), {2, 18}),
            (Filters(1e-300), {2, 18}),
            (Filters(top_k=2), {2, 18}),
            (Filters(top_k=3), {2, 18, 0, 17}),  # tokens that tie at a cut all stay
            (Filters(top_p=0.55), {2, 18}),
            (Filters(top_p=0.65), {2, 18, 0, 17}),
            (Filters(top_k=4, top_p=0.65), {2, 18}),  # top-p counts what top-k left
            (Filters(min_p=1), {2, 18}),
            (Filters(min_p=0.4), {2, 18, 0, 17}),
            (Filters(top_k=10), {2, 18, 0, 17, 9}),
            (Filters(1e30), {2, 18, 0, 17, 9}),
            (Filters(1e30, top_k=2), {2, 18}),
        ],
        ids=str,
    )
    def test_filters_keep_exactly_these_tokens(self, ops, filters, kept):
        logits = torch.full((19,), -INF)
        logits[[2, 18, 0, 17, 9, 5]] = torch.tensor([0.3, 0.3, 0.15, 0.15, 0.1, NAN]).log()
        assert set(draws(ops, logits, filters, 60)) == set(draws(ops.twin(), logits, filters, 60)) == kept

    @pytest.mark.parametrize("temperature", [0, 1])
    @pytest.mark.parametrize("values", [[NAN], [-INF], [NAN, -INF], [0.0, INF]], ids=str)
    def test_no_finite_maximum_gives_minus_one(self, ops, temperature, values):
        arguments = torch.tensor(values * 9), Filters(temperature), 0, 0
        assert ops.sample(*arguments) == ops.twin().sample(*arguments) == -1


class TestTopTokens:
    @pytest.mark.parametrize(("vocab_size", "count"), [(1, 1), (5, 5), (33, 1), (33, 33), (1001, 20)])
    def test_matches_the_twin_with_ties(self, ops, vocab_size, count):
        logits = (torch.randn(5, vocab_size) * 4).round() - 200
        for actual, expected in zip(ops.top_tokens(logits, count), ops.twin().top_tokens(logits, count), strict=True):
            assert_close(actual, expected, rtol=0, atol=2e-5 if actual.is_floating_point() else 0)

    def test_impossible_tokens_are_not_listed(self, ops):
        logits = torch.tensor([[-INF, 1, NAN, 1, -INF]])
        for top in (ops.top_tokens(logits, 3), ops.twin().top_tokens(logits, 3)):
            assert top.tokens.tolist() == [[1, 3, -1]]
            assert_close(top.logprobs, torch.tensor([[0.5, 0.5, 0]]).log())

    def test_company_and_threads_change_no_bit(self, ops):
        logits = torch.randn(7, 333)
        with threads(3):
            together = ops.top_tokens(logits, 4)
        for row in range(7):
            for alone, among_others in zip(ops.top_tokens(logits[[row]], 4), together, strict=True):
                assert_same_bits(alone, among_others[[row]])
