// A linear layer with what surrounds it: RMS norm before; bias, SwiGLU and the residual sum after.
#pragma once

#include "matmul_blocks.h"
#ifdef OUTRIDER_TILES
#include "matmul_tiles.h"
#endif

namespace outrider {
namespace {

// Rows that share one reading of the weights: their sums fit the first-level cache.
constexpr Int kChunkRows = 96;
// Tile instructions read whole tiles of 16 rows, so this many rows past the last one must be addressable.
constexpr Int kSpareRows = 16;
constexpr Int kFirstPrefetchBytes = 4096;

inline Group gather_group(const float* row, const std::int32_t* order, Int start, Int size) {
    float gathered[kGroup] = {};
    for (Int i = start; i < min(start + kGroup, size); ++i) gathered[i - start] = row[order[i]];
    return read<Group>(gathered);
}

template <class Product>
void prepare_row(const LinearArgs& args, const float* x, const Inputs& inputs, Int row) {
    const float inverse = args.gain ? inverse_rms(x, args.num_inputs, args.eps) : 1;
    for (Int g = 0; g < inputs.num_groups; ++g) {
        const auto group_of = [&](const float* row) __attribute__((always_inline)) {
            return __builtin_expect(!args.order, 1) ? load_group(row, g * kGroup, args.num_inputs)
                                                    : gather_group(row, args.order, g * kGroup, args.num_inputs);
        };
        Group group = group_of(x);
        if (args.gain) {
            const Group gain = group_of(args.gain);
            OUTRIDER_UNROLL
            for (int i = 0; i < kGroupVectors; ++i) group.v[i] = group.v[i] * inverse * gain.v[i];
        }
        if (args.balance) multiply_group(group, args.balance, g * kGroup, args.num_inputs);
        Product::prepare(group, inputs, g * inputs.num_rows + row);
    }
}

inline void finish_panel(const LinearArgs& args, Int panel, F* sums, float* out, Int num_rows) {
    const int num_cols = args.gated ? kTileCols / 2 : kTileCols;
    for (Int row = 0; row < num_rows; ++row, sums += kTileCols, out += args.out_stride) {
        if (args.bias) {
            for (int col = 0; col < kTileCols; ++col) sums[col] += load(args.bias + panel * kPanel + col * kLanes);
        }
        for (int col = 0; col < num_cols; ++col) {
            const Int first = (panel * num_cols + col) * kLanes, count = args.num_outputs - first;
            F y = sums[col];
            if (args.gated) y = y / (1 + exp(-y)) * sums[col + num_cols];
            if (args.accumulate) y += load_some(out + first, count);
            store_some(out + first, count, y);
        }
    }
}

template <class Product>
void linear_chunk(const LinearArgs& args, Int first_row, Int num_rows) {
    const Int num_groups = ceil_div(args.num_inputs, kGroup), count = num_groups * num_rows;
    const Int value_bytes = (count + kSpareRows) * Product::kInputBytes,
              panel_bytes = num_groups * block_bytes(args.type);
    char* memory = static_cast<char*>(scratch(0, value_bytes + count * sizeof(ActivationScale)));
    const Inputs inputs{memory, reinterpret_cast<ActivationScale*>(memory + value_bytes), num_rows, num_groups,
                        args.type};
    const Int panel_outputs = args.gated ? kPanel / 2 : kPanel;
    float* out = args.out + first_row * args.out_stride;
    WorkShares panels(ceil_div(args.num_outputs, panel_outputs), args.num_threads);
    parallel(args.num_threads, [&](const Worker& worker) {
        // The matmul requests only later blocks, so the first ones are requested while the rows are prepared.
        const char* first_panel = args.packed + panels.first_of(worker) * panel_bytes;
        for (Int i = 0; i < kFirstPrefetchBytes; i += 64) prefetch<2>(first_panel + i);
        for_share(worker, num_rows, [&](Int row) {
            prepare_row<Product>(args, args.x + (first_row + row) * args.num_inputs, inputs, row);
        });
        wait_for_all(worker);

        const typename Product::Session session(inputs);
        F sums[(kChunkRows + kSpareRows) * kTileCols];
        panels.run(worker, [&](Int panel) {
            for (Int row = 0; row < num_rows; ++row) {
                const float* target = out + row * args.out_stride + panel * panel_outputs;
                for (Int i = 0; i < panel_outputs; i += 16) prefetch<2>(target + i);
            }
            std::memset(sums, 0, num_rows * kTileCols * sizeof(F));
            Product::multiply(args.packed + panel * panel_bytes, inputs, sums);
            finish_panel(args, panel, sums, out, num_rows);
        });
    });
}

template <class Product>
void linear_with(const LinearArgs& args) {
    // Every panel reads all the inputs again, so they should stay in the second-level cache.
    const Int fitting = (512 << 10) / (ceil_div(args.num_inputs, kGroup) * Product::kInputBytes);
    const Int num_chunks = ceil_div(args.num_rows, min(kChunkRows, max<Int>(48, fitting)));
    for (Int chunk = 0; chunk < num_chunks; ++chunk) {
        const Int first = args.num_rows * chunk / num_chunks;
        linear_chunk<Product>(args, first, args.num_rows * (chunk + 1) / num_chunks - first);
    }
}

#ifdef OUTRIDER_TILES
template <Int Type>
using IntegerKernel = IntegersOnTiles<Type>;
using BFloatKernel = BFloatOnTiles;
#else
template <Int Type>
using IntegerKernel = OnVectors<IntegerProduct<Type>>;
using BFloatKernel = OnVectors<FloatProduct<kBFloat16>>;
#endif

// Calls `body` with the matmul for a weight type.
template <class ForBFloat, class Body>
OUTRIDER_INLINE void with_product(Int type, Body body) {
    if (type >= kQ8_0) return body(BlockKernel{});
    if (type == kInt8) return body(IntegerKernel<kInt8>{});
    if (type == kInt4) return body(IntegerKernel<kInt4>{});
    if (type == kBFloat16) return body(ForBFloat{});
    if (type == kFloat16) return body(OnVectors<FloatProduct<kFloat16>>{});
    body(OnVectors<FloatProduct<kFloat32>>{});
}

template <class ForBFloat>
void linear(const LinearArgs& args) {
    with_product<ForBFloat>(args.type, [&](auto product) { linear_with<decltype(product)>(args); });
}

void norm(const NormArgs& args) {
    parallel_for(args.num_rows * args.width > 1 << 16 ? args.num_threads : 1, args.num_rows, [&](Int row) {
        const float* x = args.x + row * args.width;
        const float inverse = inverse_rms(x, args.width, args.eps);
        for (Int i = 0; i < args.width; i += kLanes) {
            const Int count = args.width - i;
            store_some(args.out + row * args.width + i, count,
                       load_some(x + i, count) * inverse * load_some(args.gain + i, count));
        }
    });
}

template <class ForBFloat>
void describe(const DescribeArgs& args) {
    args.out[0] = kPanel;
    args.out[1] = kNarrowSums;
    args.out[2] = ForBFloat::kInputBytes == 2 * kGroup;
}

}  // namespace
}  // namespace outrider
