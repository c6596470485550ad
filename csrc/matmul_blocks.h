// One panel of weights in a stored block type times some rows, on vector registers.
//
// The weights are not rotated, so activations are not either. They get 8 bits, with a step for each 32. Integer sums
// over a sub-block are exact, and one formula scales them, so it does not matter whether a tile unpacks the codes as it
// goes, as a lone tile does, or reads them from a buffer that several tiles share.
#pragma once

#include "matmul_vectors.h"

namespace outrider {
namespace {

// kGroup activations of one row.
struct BlockInput {
    std::int8_t values[kGroup];
    float steps[2], sums[2];  // for each 32
    std::int32_t starts[4];   // for each sub-block: the value that a sum starts from, which cancels `centre`
};

// Whether the codes span a whole byte. Their products then overflow a 16-bit lane.
constexpr bool is_wide(BlockFormat f) { return f.bits == 8 || f.table == Table::kNonLinear; }

// What the kernel subtracts from each unpacked byte. 5-bit codes are always centred, so that narrow sums fit.
constexpr int centre_of(BlockFormat f) {
    return is_wide(f) ? kByteOffset : f.table == Table::kE2M1 ? 12 : f.bits == 5 ? 16 : f.zero;
}

constexpr bool has_offset(BlockFormat f) {
    return f.scales != Scales::kHalf && f.scales != Scales::kTwoLevel && f.scales != Scales::kExponent;
}

// A block as it is packed. A quad is four inputs.
template <Int Type>
struct PackedBlock {
    static constexpr BlockFormat kFormat = format_of(Type);
    static constexpr int kSubBlock = kFormat.sub_block;
    static constexpr bool kWide = is_wide(kFormat), kCentred = centre_of(kFormat) != 0, kOffset = has_offset(kFormat);

    const char* data;
    const char* first_of_four;

    OUTRIDER_INLINE U word(Int step, int col) const { return read<U>(data + step * kStepBytes + col * sizeof(U)); }
    OUTRIDER_INLINE H half(const char* plane, int col) const { return read<H>(plane + col * sizeof(H)); }

    OUTRIDER_INLINE I codes(int sub, int quad, int col) const {
        constexpr int kQuads = kSubBlock / 4;
        if constexpr (kFormat.bits == 8) return (I)word(sub * kQuads + quad, col);
        U bytes = word(sub * (kQuads / 2) + quad / 2, col) >> quad % 2 * 4 & 0x0F0F0F0F;
        if constexpr (kFormat.bits == 5 || kFormat.bits == 6) {
            constexpr int kHigh = kFormat.bits - 4;
            const U high = word(8 + sub, col);
            const int shift = quad * kHigh - 4;
            bytes |= (shift < 0 ? high << -shift : high >> shift) & ((1 << kHigh) - 1) * 0x10101010;
        }
        if constexpr (kFormat.table == Table::kNone) return (I)bytes;
        return look_up(read<Entries>(kTables[int(kFormat.table)]) + std::uint8_t(centre_of(kFormat)), (I)bytes);
    }

    // A weight is scale * (byte - centre) + offset.
    OUTRIDER_INLINE void scales(int sub, int col, F& scale, F& offset) const {
        const char* planes = data + code_bytes(kFormat);
        constexpr Int kSteps = code_bytes(kFormat) / kStepBytes;
        if constexpr (is_two_level(kFormat)) {
            const auto upper = [&](int which) __attribute__((always_inline)) {
                return widen_half(read<H>(first_of_four + upper_scale_offset(kFormat, which, col * kLanes)));
            };
            const U small = scale_bytes(kFormat) == 2 ? widen_bits(half(planes, col)) : word(kSteps, col);
            scale = upper(0) * to_float((I)(small << (24 - 8 * sub)) >> 24);
            if constexpr (kOffset) offset = -upper(1) * to_float((I)(small >> (16 + 8 * sub) & 255));
        } else if constexpr (kFormat.scales == Scales::kExponent) {
            scale = (F)halved_power_of_two((I)(widen_bits(half(planes, col)) >> 8 * sub & 255));
        } else if constexpr (kFormat.source_bytes == 36) {
            const U both = word(kSteps + (kFormat.scales == Scales::kZeroPoint ? sub : 0), col);
            scale = (F)(both & ~255u);
            offset = -scale * to_float((I)(both << 24) >> 24);
        } else {
            scale = widen_half(half(planes + sub * 2 * kPanel, col));
            if constexpr (kOffset) offset = widen_half(half(planes + (2 + sub) * 2 * kPanel, col));
        }
        if constexpr (kOffset && kFormat.bits == 5) offset = fma(scale, splat(16.f), offset);
    }
};

struct BlockBuffer {
    I codes[kGroup / 4][kTileCols];
    F scales[4][kTileCols], offsets[2][kTileCols];
};

// A block that has been unpacked. Many types share one of these, and so its code.
template <int SubBlock, bool Wide, bool Centred, bool Offset>
struct UnpackedBlock {
    static constexpr int kSubBlock = SubBlock;
    static constexpr bool kWide = Wide, kCentred = Centred, kOffset = Offset;

    const BlockBuffer* buffer;

    OUTRIDER_INLINE I codes(int sub, int quad, int col) const {
        return buffer->codes[sub * (SubBlock / 4) + quad][col];
    }
    OUTRIDER_INLINE void scales(int sub, int col, F& scale, F& offset) const {
        scale = buffer->scales[sub][col];
        if constexpr (Offset) offset = buffer->offsets[sub][col];
    }
};

template <Int Type>
void unpack(const char* panel, Int group, BlockBuffer& buffer) {
    using Block = PackedBlock<Type>;
    constexpr Int kBytes = block_bytes(Type), kQuads = Block::kSubBlock / 4;
    const Block block{panel + group * kBytes, panel + (group & ~3) * kBytes};
    OUTRIDER_UNROLL
    for (int sub = 0; sub < kGroup / Block::kSubBlock; ++sub) {
        OUTRIDER_UNROLL
        for (int col = 0; col < kTileCols; ++col) {
            block.scales(sub, col, buffer.scales[sub][col], buffer.offsets[sub % 2][col]);
            OUTRIDER_UNROLL
            for (int quad = 0; quad < kQuads; ++quad)
                buffer.codes[sub * kQuads + quad][col] = block.codes(sub, quad, col);
        }
    }
}

template <bool Signed, class V>
OUTRIDER_INLINE V add_products(V sum, V weights, V x) {
    if constexpr (Signed) return dot_signed(sum, weights, x);
    else return dot(sum, weights, x);
}

// Adds one sub-block's products to sums[row][kTileCols].
template <int Rows, class Block, class Ahead>
OUTRIDER_INLINE void multiply_sub_block(const Block& block, int sub, const BlockInput* x, F* sums, Ahead ahead) {
    constexpr bool kSigned = Block::kWide && kNarrowSums;
    I acc[Rows][kTileCols];
    OUTRIDER_UNROLL
    for (int row = 0; row < Rows; ++row) {
        OUTRIDER_UNROLL
        for (int col = 0; col < kTileCols; ++col) acc[row][col] = Block::kCentred ? splat(x[row].starts[sub]) : I{};
    }
    OUTRIDER_UNROLL
    for (int quad = 0; quad < Block::kSubBlock / 4; ++quad) {
        ahead(quad);
        I w[kTileCols];
        OUTRIDER_UNROLL
        for (int col = 0; col < kTileCols; ++col) w[col] = block.codes(sub, quad, col);
        OUTRIDER_UNROLL
        for (int row = 0; row < Rows; ++row) {
            const I four = splat(read<std::int32_t>(x[row].values + sub * Block::kSubBlock + 4 * quad));
            OUTRIDER_UNROLL
            for (int col = 0; col < kTileCols; ++col)
                acc[row][col] = add_products<kSigned>(acc[row][col], w[col], four);
        }
    }
    const int half = sub * Block::kSubBlock / 32;
    OUTRIDER_UNROLL
    for (int col = 0; col < kTileCols; ++col) {
        F scale, offset = {};
        block.scales(sub, col, scale, offset);
        OUTRIDER_UNROLL
        for (int row = 0; row < Rows; ++row) {
            const F products = to_float(kSigned ? acc[row][col] : finish_dot(acc[row][col]));
            F sum = fma(products * scale, splat(x[row].steps[half]), sums[row * kTileCols + col]);
            if constexpr (Block::kOffset) sum = fma(offset, splat(x[row].sums[half]), sum);
            sums[row * kTileCols + col] = sum;
        }
    }
}

// A lone tile has little time to wait for memory, so each quad asks for its share of a later block.
template <Int Type, int Rows>
__attribute__((noinline)) void multiply_packed(const char* panel, const Inputs& inputs, F* sums) {
    using Block = PackedBlock<Type>;
    using Ahead = Prefetcher<1, kPrefetchLevel, 0>;
    constexpr Int kBytes = block_bytes(Type), kLines = ceil_div(kBytes, 64), kQuads = Block::kSubBlock / 4;
    F own[Rows * kTileCols];
    std::memcpy(own, sums, sizeof own);
    for (Int group = 0; group < inputs.num_groups; ++group) {
        const Block block{panel + group * kBytes, panel + (group & ~3) * kBytes};
        const auto* x = reinterpret_cast<const BlockInput*>(inputs.values) + group * Rows;
        OUTRIDER_UNROLL
        for (int sub = 0; sub < kGroup / Block::kSubBlock; ++sub) {
            multiply_sub_block<Rows>(
                block, sub, x, own, [&](int quad) __attribute__((always_inline)) {
                    const Int turn = sub * kQuads + quad, end = ceil_div((turn + 1) * kLines, 16);
                    OUTRIDER_UNROLL
                    for (Int line = ceil_div(turn * kLines, 16); line < end; ++line) {
                        prefetch(block.data + prefetch_distance(Type) + 64 * line);
                        if (!kTunedForZen || line % 4) continue;
                        const char* first = Ahead::scattered(block.data + Ahead::kLead + 64 * line, ~3);
                        OUTRIDER_UNROLL
                        for (int stream = 0; stream < 4; ++stream) prefetch<2>(first + (stream << 13));
                    }
                });
        }
    }
    std::memcpy(sums, own, sizeof own);
}

template <class Block, int Rows>
__attribute__((noinline)) void multiply_unpacked(const BlockBuffer& buffer, const BlockInput* x, F* sums,
                                                 const char* ahead, Int stride) {
    OUTRIDER_UNROLL
    for (int sub = 0; sub < kGroup / Block::kSubBlock; ++sub) {
        multiply_sub_block<Rows>(
            Block{&buffer}, sub, x, sums, [&](int quad) __attribute__((always_inline)) {
                constexpr int kLines = kStepBytes / 64;
                if (quad % 2) return;
                OUTRIDER_UNROLL
                for (int line = 0; line < 2 * kLines; ++line) prefetch(ahead + 64 * line);
                ahead += stride;
            });
    }
}

template <Int Type>
void multiply_blocks(const char* panel, const Inputs& inputs, F* sums) {
    using Packed = PackedBlock<Type>;
    using Block = UnpackedBlock<Packed::kSubBlock, Packed::kWide, Packed::kCentred, Packed::kOffset>;
    // A signed product needs two more registers.
    constexpr int kMostRows = Packed::kWide && kNarrowSums ? 4 : kTileRows;
    if (inputs.num_rows <= kMostRows) {
        return with_constant<kMostRows>(
            inputs.num_rows, [&](auto rows) { multiply_packed<Type, decltype(rows)::value>(panel, inputs, sums); });
    }
    constexpr Int kBytes = block_bytes(Type);
    const Int num_tiles = ceil_div(inputs.num_rows, kMostRows), share = ceil_div(kBytes, num_tiles);
    const Int least = inputs.num_rows / num_tiles, num_larger = inputs.num_rows % num_tiles;
    void (*tiles[2])(const BlockBuffer&, const BlockInput*, F*, const char*, Int);
    for (Int extra = 0; extra < 2; ++extra) {
        with_constant<kMostRows>(least + extra,
                                 [&](auto rows) { tiles[extra] = multiply_unpacked<Block, decltype(rows)::value>; });
    }
    BlockBuffer buffer;
    const auto* x = reinterpret_cast<const BlockInput*>(inputs.values);
    for (Int group = 0; group < inputs.num_groups; ++group) {
        unpack<Type>(panel, group, buffer);
        const char* ahead = panel + group * kBytes + prefetch_distance(Type);
        for (Int tile = 0, row = 0; tile < num_tiles; ++tile) {
            const Int extra = tile < num_larger;
            tiles[extra](buffer, x, sums + row * kTileCols, ahead + tile * share, ceil_div(share, 8));
            x += least + extra, row += least + extra;
        }
    }
}

// All block types, chosen by `Inputs::type`.
struct BlockKernel {
    static constexpr Int kInputBytes = sizeof(BlockInput);

    struct Session {
        explicit Session(const Inputs&) {}
    };

    static void prepare(const Group& group, const Inputs& inputs, Int at) {
        constexpr int kVectors = 16 / kLanes;  // in the smallest sub-block
        const BlockFormat f = format_of(inputs.type);
        BlockInput& out = reinterpret_cast<BlockInput*>(inputs.values)[at];
        for (int half = 0; half < 2; ++half) {
            const F* values = group.v + 2 * half * kVectors;
            F largest = {}, broken = {};
            OUTRIDER_UNROLL
            for (int i = 0; i < 2 * kVectors; ++i) largest = max(largest, abs(values[i])), broken += values[i] * 0;
            const float step = max(max_lanes(largest) * (1.f / 127), 1e-15f) + sum_lanes(broken), inverse = 1 / step;
            U totals[2] = {};
            OUTRIDER_UNROLL
            for (int i = 0; i < 2 * kVectors; ++i) {
                const I rounded = round_to_int(values[i] * inverse);
                totals[i / kVectors] += (U)rounded;
                write(out.values + 32 * half + i * kLanes, low_bytes(rounded));
            }
            const auto start = [&](U total) {  // from the sums of a lane's two halves
                const U each = total * static_cast<std::uint32_t>(-centre_of(f));
                return static_cast<std::int32_t>(kNarrowSums ? (each[0] & 0xFFFF) | each[2] << 16 : each[0] + each[2]);
            };
            const U whole = fold<2>(totals[0] + totals[1], kAdd);
            out.steps[half] = step;
            out.sums[half] = step * static_cast<std::int32_t>(whole[0] + whole[2]);
            if (f.sub_block == 32) out.starts[half] = start(whole);
            for (int i = 0; i < 2 && f.sub_block == 16; ++i) out.starts[2 * half + i] = start(fold<2>(totals[i], kAdd));
        }
    }

    static void multiply(const char* panel, const Inputs& inputs, F* sums) {
        with_constant<kNumBlockTypes>(inputs.type - kQ8_0 + 1, [&](auto number) {
            multiply_blocks<kQ8_0 + decltype(number)::value - 1>(panel, inputs, sums);
        });
    }
};

}  // namespace
}  // namespace outrider
