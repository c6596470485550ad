"""The kernels for experts, recurrent layers and row-wise ops, against their twins. It is used as kernel_checks is."""

import random

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from outrider.batch import Segment
from outrider.ops.cpu import MAP_CODES
from outrider.ops.interface import Choices, ScanInputs, convolution_size, scan_size
from outrider.recurrent_cache import RecurrentCache
from support.kernel_checks import (
    INF,
    NAN,
    assert_same_bits,
    chain,
    each_weight_type,
    random_tree,
    relative_error,
    threads,
)


class Mixture:
    def __init__(self, num_rows, num_experts=5, top_k=2, width=70, inner=37, bias=False):
        self.x, self.shares = torch.randn(num_rows, width), torch.rand(num_rows, top_k)
        self.chosen = torch.rand(num_rows, num_experts).argsort(1)[:, :top_k]
        self.ups = list(torch.randn(2, num_experts, inner, width) / width**0.5)
        self.down = torch.randn(num_experts, width, inner) / inner**0.5
        self.biases = (
            [list(torch.randn(2, num_experts, inner)), [torch.randn(num_experts, width)]] if bias else [(), ()]
        )

    def on(self, ops, weight_type, held=slice(0, None)):
        """A function from a slice of the rows to their outputs, with only the `held` experts in the stacks."""
        ups, down, *biases = ([one[held] for one in some] for some in (self.ups, [self.down], *self.biases))
        up = ops.pack_experts(ups, weight_type, biases[0], one_input=True)
        down = ops.pack_experts(down, weight_type, biases[1], one_input=False)

        def run(rows=slice(None), num_touched=None):
            inner = ops.experts(self.x[rows], up, Choices(self.chosen[rows], held.start, num_touched))
            return ops.experts(inner, down, Choices(self.chosen[rows], held.start), self.shares[rows])

        return run


class TestExperts:
    @each_weight_type
    @pytest.mark.parametrize("bias", [False, True])
    def test_matches_the_twin(self, ops, weight_type, bias):
        mixture = Mixture(9, bias=bias)
        found, expected = (mixture.on(one, weight_type)() for one in (ops, ops.twin()))
        # A value on the edge between two steps may round either way. That moves far less than the type itself does.
        assert relative_error(found, expected) < {"int4": 2e-2, "int8": 4e-3, "bfloat16": 4e-3}.get(weight_type, 2e-6)

    def test_the_twin_is_the_weighted_sum_of_the_chosen_mlps(self, ops):
        mixture = Mixture(4)
        gate, up, down = (stack[mixture.chosen] for stack in (*mixture.ups, mixture.down))
        x = mixture.x[:, None, :, None]
        expected = ((down @ (functional.silu(gate @ x) * (up @ x)))[..., 0] * mixture.shares[..., None]).sum(1)
        assert_close(mixture.on(ops.twin(), "float32")(), expected)

    @each_weight_type
    def test_company_and_threads_change_no_bit(self, ops, weight_type):
        run = Mixture(150, num_experts=3, width=20, inner=9).on(ops, weight_type)  # an expert gets two chunks of rows
        together = run()
        for rows in (slice(0, 1), slice(3, 10), slice(149, 150)):
            assert_same_bits(run(rows), together[rows])
        with threads(3):
            assert_same_bits(run(), together)

    def test_shares_of_the_experts_add_up_and_the_touched_ones_are_counted(self, ops):
        mixture, count = Mixture(3, num_experts=9), torch.zeros(1, dtype=torch.int64)
        parts = [mixture.on(ops, "float32", held)(num_touched=count) for held in (slice(0, 4), slice(4, 9))]
        assert_close(sum(parts), mixture.on(ops, "float32")())
        assert count.item() == len(mixture.chosen.unique())


class Convolution:
    def __init__(self, num_channels, width, bias):
        self.weights, self.bias = torch.randn(width, num_channels), torch.randn(num_channels) if bias else None
        self.width, self.size = num_channels, convolution_size(num_channels, width)

    def run(self, ops, rows, plan):
        return ops.convolve(rows, self.weights, self.bias, plan)

    def by_definition(self, rows):
        padded = functional.pad(rows.T, (len(self.weights) - 1, 0))
        return functional.conv1d(padded, self.weights.T[:, None], self.bias, groups=self.width).T


class Scan:
    def __init__(self, num_heads, num_key_heads, key_width, value_width, decay_width, delta_rule):
        keys, self.delta_rule = (num_key_heads, key_width), delta_rule
        self.shapes = keys, keys, (num_heads, value_width), (num_heads, decay_width), (num_heads, 1)
        self.width = sum(a * b for a, b in self.shapes)
        self.size = scan_size(self.inputs(torch.zeros(1, self.width)))

    def inputs(self, rows):
        """Only IEEE operations, so that a row's inputs do not depend on its company either."""
        parts = rows.split([a * b for a, b in self.shapes], 1)
        queries, keys, values, decays, rates = (x.unflatten(1, s) for x, s in zip(parts, self.shapes, strict=True))
        decays, rates = 1 / (1 + 0.2 * decays * decays), 1 / (1 + rates[..., 0].abs())
        return ScanInputs(queries, keys * keys.shape[2] ** -0.5, values, decays, rates, self.delta_rule)

    def run(self, ops, rows, plan):
        return ops.scan(self.inputs(rows), plan).flatten(1)

    def by_definition(self, rows):
        state, outputs = torch.zeros(self.shapes[2][0], self.shapes[0][1], self.shapes[2][1]), []
        for query, key, value, decay, rate in zip(*self.inputs(rows)[:5], strict=True):
            query, key = (x.repeat_interleave(len(value) // len(x), 0)[..., None] for x in (query, key))
            state = state * decay[..., None]
            update = rate[:, None] * (value - (key * state).sum(1) * self.delta_rule)
            state = state + key * update[:, None]
            outputs.append((query * state).sum(1).flatten())
        return torch.stack(outputs)


LAYERS = {
    "convolution": lambda: Convolution(300, 4, bias=True),
    "narrow-convolution": lambda: Convolution(5, 2, bias=False),
    "delta-rule": lambda: Scan(4, 2, 19, 37, 1, delta_rule=True),
    "decay-by-key": lambda: Scan(2, 2, 16, 32, 16, delta_rule=True),
    "mamba2": lambda: Scan(6, 1, 7, 10, 1, delta_rule=False),
}


def passes(ops, layer):
    """Yield each row's inputs along its path, and its output, over chunks, trees, acceptances and a saved state."""
    cache, draws, texts = RecurrentCache([layer.size], ops.device), random.Random(0), {0: [], 1: []}
    noise, at_save = torch.Generator().manual_seed(0), None
    for step in range(6):
        if step == 4:
            texts[2] = at_save
        segments = []
        for owner, text in texts.items():
            tree = chain(70 if owner else 3) if not step else random_tree(draws.choice([1, 6, 12]), step + owner)
            segment = Segment(tree, len(text), [], owner=owner, num_known=1 if step else len(tree))
            saves = [(len(text) + 1, 7)] if (step, owner) == (2, 1) else []
            segments.append(segment._replace(saves=saves, restores=7 if (step, owner) == (4, 2) else -1))
        rows = torch.randn(sum(len(segment.tree) for segment in segments), layer.width, generator=noise)
        results = iter(zip(rows, layer.run(ops, rows, cache.plan(segments)), strict=True))
        for segment in segments:
            paths, nodes = {-1: texts[segment.owner]}, {-1: []}
            for node, parent in enumerate(segment.tree.parents):
                row, output = next(results)
                paths[node], nodes[node] = [*paths[parent], row], [*nodes[parent], node]
                if step or node % 23 == 0:
                    yield torch.stack(paths[node]), output
            at_save = paths[0] if segment.saves else at_save
            last = draws.randrange(segment.num_known - 1, len(segment.tree))
            texts[segment.owner] = paths[last]
            cache.accept(segment.owner, nodes[last][segment.num_known :])


def as_prompt(ops, layer, rows):
    plan = RecurrentCache([layer.size], ops.device).plan([Segment(chain(len(rows)), 0, [], num_known=len(rows))])
    return layer.run(ops, rows, plan)


@pytest.mark.parametrize("kind", LAYERS)
class TestRecurrent:
    def test_kernel_and_twin_follow_the_definition_through_trees(self, ops, kind):
        layer = LAYERS[kind]()
        found = list(zip(passes(ops, layer), passes(ops.twin(), layer), strict=True))
        assert len(found) > 40
        for (path, output), (_, twins) in found[::3]:
            expected = layer.by_definition(path)[-1]
            assert_close(output, expected, rtol=1e-4, atol=1e-4)
            assert_close(twins, expected, rtol=1e-4, atol=1e-4)

    def test_a_node_has_the_bits_of_its_path_as_a_prompt_on_other_threads(self, ops, kind):
        layer = LAYERS[kind]()
        found = list(passes(ops, layer))
        with threads(3):
            for path, output in found[::5]:
                assert_same_bits(output, as_prompt(ops, layer, path)[-1])

    def test_a_tree_grown_over_two_passes_has_the_bits_of_one(self, ops, kind):
        layer, tree = LAYERS[kind](), random_tree(14, 3)
        rows, cache = torch.randn(14, layer.width), RecurrentCache([layer.size], ops.device)
        whole = layer.run(ops, rows, cache.plan([Segment(tree, 0, [])]))
        layer.run(ops, rows[:6], cache.plan([Segment(random_tree(6, 3), 0, [])]))
        assert_same_bits(layer.run(ops, rows[6:], cache.plan([Segment(tree, 0, [], num_earlier=6)])), whole[6:])


IEEE = {
    "copy": lambda a: a,
    "plus": torch.add,
    "minus": torch.sub,
    "times": torch.mul,
    "over": torch.div,
    "minimum": torch.minimum,
    "maximum": torch.maximum,
    "less": torch.lt,
    "at_most": torch.le,
    "equal": torch.eq,
    "where": lambda a, b, c: torch.where(a != 0, b, c),
    "abs": torch.abs,
}
ROUNDED = {name: getattr(torch, name) for name in "exp sigmoid tanh erf sqrt rsqrt expm1 log log1p cos sin pow".split()}  # noqa: SIM905
ROUNDED |= {"silu": functional.silu, "gelu": functional.gelu, "softplus": lambda a, b: functional.softplus(a)}
ROUNDED |= {"gelu_tanh": lambda a: functional.gelu(a, approximate="tanh")}


def arguments_for(name):
    a = torch.randn(3, 5, 41) * torch.logspace(-3, 1.3, 41)
    a[0, 0, :3] = torch.tensor([0, NAN, -90])
    others = [torch.randn(41, 5).T.round(), torch.randn(3, 1, 1)]  # one transposed, and both broadcast
    if name == "softplus":
        return a, 20.0
    return a, *others[: 2 if name == "where" else name in ("pow", *list(IEEE)[1:10])]


class TestRowwise:
    def test_every_function_is_checked(self, ops):
        assert set(MAP_CODES) == {*IEEE, *ROUNDED}

    @pytest.mark.parametrize("name", IEEE)
    def test_ieee_functions_give_torchs_values_exactly(self, ops, name):
        expected = IEEE[name](*(inputs := arguments_for(name)))
        assert_close(ops.map(name, torch.empty_like(expected), *inputs), expected, rtol=0, atol=0, equal_nan=True)

    @pytest.mark.parametrize("name", ROUNDED)
    def test_other_functions_are_near_torchs_and_the_same_wherever_an_element_lies(self, ops, name):
        a, *others = arguments_for(name)
        found = ops.map(name, torch.empty_like(a), a, *others)
        assert_close(found, ROUNDED[name](a, *others), rtol=2e-6, atol=1e-6, equal_nan=True)
        moved = [x.expand(a.shape)[1:, :, 3::2] if isinstance(x, torch.Tensor) else x for x in (a, *others)]
        assert_close(
            ops.map(name, torch.empty(19, 5, 2).permute(2, 1, 0), *moved),
            found[1:, :, 3::2],
            rtol=0,
            atol=0,
            equal_nan=True,
        )

    @pytest.mark.parametrize("shape", [(), (20_001,), (7, 3001)], ids=str)
    def test_integers_and_booleans_convert_on_any_number_of_threads(self, ops, shape):
        integers, mask = torch.randint(-(2**40), 2**40, shape), torch.rand(shape) > 0.5
        with threads(3):
            assert_same_bits(
                ops.map("times", torch.empty(shape), integers, mask)[None], (integers.float() * mask)[None]
            )

    @pytest.mark.parametrize("length", [1, 7, 16, 600])
    def test_sums_and_maxima_do_not_depend_on_strides_or_threads(self, ops, length):
        x, other = torch.randn(6, 5, length), torch.randn(length)
        sums = ops.along("dot", torch.empty(6, 5, 1), x, other)
        assert_close(sums, (x * other).sum(2, keepdim=True), rtol=1e-4, atol=1e-4)
        with threads(3):
            assert_same_bits(ops.along("dot", torch.empty(6, 5, 1), x.mT.contiguous().mT, other), sums)
        assert_same_bits(ops.along("greatest", torch.empty(6, 5, 1), x), x.amax(2, keepdim=True))

    def test_top_k_gather_and_scatter(self, ops):
        x = torch.randn(4, 33).round()
        x[0], x[1, 5:] = NAN, -INF
        indices = ops.along("top_k", torch.empty(4, 8, dtype=torch.int64), x)
        assert torch.equal(indices, x.sort(descending=True, stable=True).indices[:, :8])
        x, values = torch.randn(4, 33), torch.randn(4, 8)
        assert torch.equal(ops.along("gather", torch.empty(4, 8), x, indices), x.gather(1, indices))
        assert torch.equal(ops.along("scatter", x.clone(), values, indices), x.scatter(1, indices, values))
