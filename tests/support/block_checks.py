"""The kernels for stored block types, against the `gguf` package's decoding. It is used as kernel_checks is."""

import pytest
import torch
from torch.nn.functional import silu

from outrider.ops.interface import Choices, MixedLinear, Norm
from outrider.ops.quantize import block_grid
from outrider.ops.stored import BLOCK_CODES, BLOCK_TYPES, STORED, StoredMatrix, StoredTensor, decode
from support.kernel_checks import assert_same_bits, relative_error, threads
from support.random_blocks import random_blocks

each_block_type = pytest.mark.parametrize("kind", BLOCK_TYPES)


def stored(kind, *shape, order=None, data=None):
    """A random weight, and its values by the makers' decoding."""
    num_rows, num_inputs = torch.Size(shape[:-1]).numel(), shape[-1]
    data = random_blocks(kind, num_rows, num_inputs) if data is None else data
    values = decode(kind, data)[:, slice(None) if order is None else order.argsort()]
    matrix = StoredMatrix(kind, num_rows, num_inputs, lambda: data, order)
    return StoredTensor.of(matrix, *shape[:-1]), values.view(shape)


def odd_width(kind):
    """More than one block, and where the type allows it, not a whole group of 64."""
    return 512 if BLOCK_TYPES[kind].inputs == 256 else 160


class TestBlockTypes:
    @each_block_type
    def test_a_table_decodes_to_the_makers_values(self, ops, kind):
        width, rows = odd_width(kind), torch.tensor([4, 0, 4, 2])
        data, out = random_blocks(kind, 5, width), torch.empty(4, width)
        ops._kernels["decode_rows"](data, BLOCK_CODES[kind], data.stride(0), width, 5, rows, 4, out, 2)
        assert torch.equal(out, decode(kind, data)[rows])

    @each_block_type
    def test_the_weights_are_not_rounded_again(self, ops, kind):
        weight, values = stored(kind, 70, odd_width(kind))
        packed = ops.pack([weight], STORED)
        assert packed.weight_type == kind
        assert relative_error(ops.linear(torch.eye(values.shape[1]), packed), values.T) < 3e-7

    @each_block_type
    def test_company_and_threads_change_no_bit(self, ops, kind):
        (weight, values), x = stored(kind, 70, odd_width(kind)), torch.randn(103, odd_width(kind))
        packed = ops.pack([weight], STORED)
        together = ops.linear(x, packed)
        assert relative_error(together, block_grid(x) @ values.T) < 1e-5
        for count in (*range(1, 10), 13, 17):
            assert_same_bits(ops.linear(x[-count:], packed), together[-count:])
        with threads(3):
            assert_same_bits(ops.linear(x, packed), together)

    @each_block_type
    @pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
    def test_the_largest_codes_times_the_largest_inputs_do_not_overflow(self, ops, kind, byte):
        weight, values = stored(kind, 3, 256, data=random_blocks(kind, 3, 256, byte))
        x = torch.tensor([1.0, -1.0, 1.0])[:, None].repeat(1, 256)
        for rows in (x[:1], x[1:2], x):
            found, size = ops.linear(rows, ops.pack([weight], STORED)), values.abs().sum(1)
            assert ((found - rows @ values.T).abs() <= 1e-5 * size + 1e-4).all()

    @pytest.mark.parametrize("kinds", [("Q4_K", "Q4_K"), ("Q4_K", "Q6_K"), ("IQ4_XS", "Q3_K")], ids="-".join)
    @pytest.mark.parametrize("gated", [False, True])
    def test_parts_of_any_types_join_with_norm_bias_and_residual(self, ops, kinds, gated):
        weights, values = zip(*(stored(kind, 37, 256) for kind in kinds), strict=True)
        x, norm, biases = torch.randn(5, 256), Norm(torch.rand(256) + 0.5, 1e-6), list(torch.randn(2, 37))
        halves = [torch.rms_norm(x, [256], *norm) @ part.T + bias for part, bias in zip(values, biases, strict=True)]
        expected = silu(halves[0]) * halves[1] if gated else torch.cat(halves, 1)
        for each in (ops, ops.twin()):
            packed, residual = each.pack(weights, STORED, biases, gated), torch.randn_like(expected)
            assert isinstance(packed, MixedLinear) == (kinds[0] != kinds[1])
            assert relative_error(each.linear(x, packed, norm, residual.clone()) - residual, expected) < 3e-2

    def test_rows_may_be_shuffled_between_types_and_inputs_reordered(self, ops):
        order, rows, x = torch.randperm(96).int(), torch.randperm(50), torch.randn(4, 96)
        (first, a), (second, b), third = (
            stored("affine4", 20, 96, order=order),
            stored("Q8_0", 20, 96),
            torch.randn(10, 96),
        )
        whole = torch.cat([first, second, StoredTensor.of(StoredMatrix("float32", 10, 96, lambda: third))])
        expected = torch.cat([block_grid(x[:, order]) @ a[:, order].T, block_grid(x) @ b.T, x @ third.T], 1)
        for each in (ops, ops.twin()):
            assert (
                relative_error(each.linear(x, each.pack([whole.index_select(0, rows)], STORED)), expected[:, rows])
                < 1e-5
            )

    @pytest.mark.parametrize("kinds", [*zip(BLOCK_TYPES, BLOCK_TYPES, strict=True), ("Q4_K", "Q5_K")], ids="-".join)
    def test_experts_give_the_bits_of_their_own_matrices(self, ops, kinds):
        stacks = [stored(kind, 3, 21, odd_width(kind))[0] for kind in kinds]
        x, chosen = torch.randn(6, stacks[0].shape[2]), torch.rand(6, 3).argsort(1)[:, :2]
        found = ops.experts(x, ops.pack_experts(stacks, STORED, one_input=True), Choices(chosen)).view(6, 2, 21)
        each = [ops.linear(x, ops.pack([stack[i] for stack in stacks], STORED, gated=True)) for i in range(3)]
        assert_same_bits(found, torch.stack(each)[chosen, torch.arange(6)[:, None]])
