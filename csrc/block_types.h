// The types in which quantised checkpoints store weights: how to decode them, and how we lay them out.
//
// Each is a small integer, or an index into a table of 16, times a scale for each sub-block of 16 or 32 inputs, less an
// optional offset. Repacking only moves those bits, so nothing is rounded a second time.
//
// As in packing.h, a panel is a list of blocks of kGroup inputs, and a step holds four bytes for each output. A block
// has the codes' low nibbles, then any higher bits, then the scales. 8-bit codes take whole bytes instead.
#pragma once

#include "threads.h"

namespace outrider {
namespace {

constexpr Int kPanel = kTileCols * kLanes;
constexpr Int kStepBytes = 4 * kPanel;

enum class Table { kNone, kNonLinear, kE2M1 };

enum class Scales {
    kHalf,                // a float16 for each 32 inputs
    kHalfAndMinimum,      // two: the second is added
    kTwoLevel,            // an int8 for each sub-block, under a float16 for each 256 inputs
    kTwoLevelAndMinimum,  // likewise for the scale, and for a minimum that is subtracted
    kExponent,            // a power of two for each 32
    kZeroPoint,           // a word for each 32: the top 24 bits of a float32, and the code that means zero
    kWideZeroPoint,       // one such word for each 64
};

struct BlockFormat {
    int bits;
    Table table;
    Scales scales;
    int sub_block, zero;              // `zero` is the code that means 0, unless there is a table
    int source_inputs, source_bytes;  // of a block in the file
};

// In the order of `Type`, from kQ8_0 on.
constexpr BlockFormat kBlockFormats[] = {
    {8, Table::kNone, Scales::kHalf, 32, 0, 32, 34},
    {4, Table::kNone, Scales::kHalf, 32, 8, 32, 18},
    {4, Table::kNone, Scales::kHalfAndMinimum, 32, 0, 32, 20},
    {5, Table::kNone, Scales::kHalf, 32, 16, 32, 22},
    {5, Table::kNone, Scales::kHalfAndMinimum, 32, 0, 32, 24},
    {4, Table::kNone, Scales::kTwoLevelAndMinimum, 32, 0, 256, 144},
    {5, Table::kNone, Scales::kTwoLevelAndMinimum, 32, 0, 256, 176},
    {6, Table::kNone, Scales::kTwoLevel, 16, 32, 256, 210},
    {4, Table::kNonLinear, Scales::kHalf, 32, 0, 32, 18},
    {4, Table::kNonLinear, Scales::kTwoLevel, 32, 0, 256, 136},
    {4, Table::kE2M1, Scales::kExponent, 32, 0, 32, 17},
    {4, Table::kNone, Scales::kZeroPoint, 32, 0, 32, 36},
    {4, Table::kNone, Scales::kWideZeroPoint, 32, 0, 32, 36},
    {8, Table::kNone, Scales::kZeroPoint, 32, 0, 32, 36},
};
constexpr int kNumBlockTypes = sizeof kBlockFormats / sizeof *kBlockFormats;

constexpr std::int8_t kTables[][16] = {
    {},
    {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113},
    {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12},  // doubled
};

constexpr BlockFormat format_of(Int type) { return kBlockFormats[type - kQ8_0]; }
constexpr bool is_two_level(BlockFormat f) {
    return f.scales == Scales::kTwoLevel || f.scales == Scales::kTwoLevelAndMinimum;
}

// The bytes of scales that a block has for each output. A two-level block has one more, as its share of the float16s.
constexpr Int scale_bytes(BlockFormat f) {
    switch (f.scales) {
        case Scales::kHalfAndMinimum:
        case Scales::kZeroPoint:
            return 8;
        case Scales::kTwoLevel:
            return kGroup / f.sub_block;
        case Scales::kExponent:
            return 2;
        default:
            return 4;
    }
}
constexpr Int code_bytes(BlockFormat f) { return kGroup * f.bits / 8 * kPanel; }
constexpr Int stored_block_bytes(BlockFormat f) { return code_bytes(f) + (scale_bytes(f) + is_two_level(f)) * kPanel; }

// Where the float16 of a two-level type lies, from the first of the four blocks that it covers. The scales of a panel
// fill the spare bytes of two blocks, and the minimums those of the other two, so that all blocks have one size.
constexpr Int upper_scale_offset(BlockFormat f, Int is_minimum, Int column) {
    const Int block = 2 * is_minimum + column / (kPanel / 2);
    return (block + 1) * stored_block_bytes(f) - kPanel + 2 * (column % (kPanel / 2));
}

// kGroup inputs of one output, as the file has them.
struct DecodedGroup {
    std::uint8_t codes[kGroup];
    std::uint8_t scales[8];  // as `scale_bytes` counts them
    std::uint16_t upper[2];
};

OUTRIDER_INLINE void split_nibbles(const std::uint8_t* __restrict bytes, Int count, std::uint8_t* codes) {
    for (Int i = 0; i < count; ++i) codes[i] = bytes[i] & 15, codes[count + i] = bytes[i] >> 4;
}

OUTRIDER_INLINE void decode_small_block(Int type, const std::uint8_t* block, Int half, DecodedGroup& out) {
    const BlockFormat f = format_of(type);
    std::uint8_t* codes = out.codes + 32 * half;
    const std::uint8_t* tail = block + f.source_bytes;
    if (f.scales == Scales::kZeroPoint || f.scales == Scales::kWideZeroPoint)
        std::memcpy(out.scales + 4 * half, block, 4);
    else if (f.scales == Scales::kExponent) out.scales[half] = block[0];
    else std::memcpy(out.scales + 2 * half, block, 2);
    if (f.scales == Scales::kHalfAndMinimum) std::memcpy(out.scales + 4 + 2 * half, block + 2, 2);
    if (f.source_bytes > 32) return void(std::memcpy(codes, tail - 32, 32));
    split_nibbles(tail - 16, 16, codes);
    for (Int i = 0; i < 32 && f.bits == 5; ++i) codes[i] |= (tail[i / 8 - 20] >> i % 8 & 1) << 4;
}

OUTRIDER_INLINE void decode_large_block(Int type, const std::uint8_t* block, Int quarter, DecodedGroup& out) {
    if (type == kQ6_K) {
        const std::uint8_t *low = block + quarter / 2 * 64, *high = block + 128 + quarter / 2 * 32;
        const int shift = quarter % 2 * 4;
        for (Int i = 0; i < 32; ++i) {
            out.codes[i] = (low[i] >> shift & 15) | (high[i] >> shift & 3) << 4;
            out.codes[32 + i] = (low[32 + i] >> shift & 15) | (high[i] >> (shift + 2) & 3) << 4;
        }
        std::memcpy(out.scales, block + 192 + 4 * quarter, 4);
        return void(std::memcpy(out.upper, block + 208, 2));
    }
    std::memcpy(out.upper, block, 4);
    if (type != kIQ4_XS) split_nibbles(block + (type == kQ5_K ? 48 : 16) + 32 * quarter, 32, out.codes);
    for (Int half = 0; half < 2; ++half) {
        const Int sub = 2 * quarter + half;
        const std::uint8_t* packed = block + 4;
        if (type == kIQ4_XS) {
            split_nibbles(block + 8 + 16 * sub, 16, out.codes + 32 * half);
            const int high = read<std::uint16_t>(block + 2) >> 2 * sub & 3;
            out.scales[half] = ((packed[quarter] >> 4 * half & 15) | high << 4) - 32;
            continue;
        }
        out.scales[half] = sub < 4 ? packed[sub] & 63 : (packed[sub + 4] & 15) | packed[sub - 4] >> 6 << 4;
        out.scales[2 + half] = sub < 4 ? packed[sub + 4] & 63 : packed[sub + 4] >> 4 | packed[sub] >> 6 << 4;
        for (Int i = 0; i < 32 && type == kQ5_K; ++i) out.codes[32 * half + i] |= (block[16 + i] >> sub & 1) << 4;
    }
}

// Inputs past the row's end get a scale of zero.
OUTRIDER_INLINE DecodedGroup decode_group(Int type, const std::uint8_t* row, Int group, Int num_inputs) {
    const BlockFormat f = format_of(type);
    DecodedGroup out = {};
    if (is_two_level(f)) decode_large_block(type, row + group / 4 * f.source_bytes, group % 4, out);
    for (Int half = 0; half < 2 && !is_two_level(f) && group * kGroup + 32 * half < num_inputs; ++half)
        decode_small_block(type, row + (2 * group + half) * f.source_bytes, half, out);
    return out;
}

// Copies one output's share of a block, `Unit` bytes to a plane.
template <int Unit>
OUTRIDER_INLINE void scatter(const void* values, Int num_bytes, char* planes, Int column) {
    OUTRIDER_UNROLL
    for (Int i = 0; i < num_bytes / Unit; ++i)
        std::memcpy(planes + (i * kPanel + column) * Unit, static_cast<const char*>(values) + i * Unit, Unit);
}

// What is added to an 8-bit code or a table's entry. Narrow sums multiply them as signed bytes.
constexpr int kByteOffset = kNarrowSums ? 0 : kWeightOffset;

OUTRIDER_INLINE void place_group(const DecodedGroup& decoded, BlockFormat f, char* block, Int group, Int column) {
    std::uint32_t quads[16], steps[16] = {};
    std::memcpy(quads, decoded.codes, sizeof quads);
    OUTRIDER_UNROLL
    for (Int i = 0; i < 16; ++i) {
        if (f.bits == 8) steps[i] = quads[i] ^ kByteOffset * 0x01010101u;
        else steps[i / 2] |= (quads[i] & 0x0F0F0F0F) << i % 2 * 4;
        if (f.bits == 5) steps[8 + i / 8] |= (quads[i] >> 4 & 0x01010101) << i % 8;
        if (f.bits == 6) steps[8 + i / 4] |= (quads[i] >> 4 & 0x03030303) << i % 4 * 2;
    }
    scatter<4>(steps, kGroup * f.bits / 8, block, column);
    const bool in_halves = f.scales == Scales::kHalf || f.scales == Scales::kHalfAndMinimum || scale_bytes(f) == 2;
    if (in_halves) scatter<2>(decoded.scales, scale_bytes(f), block + code_bytes(f), column);
    else scatter<4>(decoded.scales, scale_bytes(f), block + code_bytes(f), column);
    for (Int i = 0; i < 2 && is_two_level(f) && group % 4 == 0; ++i)
        write(block + upper_scale_offset(f, i, column), decoded.upper[i]);
}

template <Int Type>
void repack_row(const std::uint8_t* row, Int num_inputs, char* packed, Int column) {
    constexpr BlockFormat kFormat = format_of(Type);
    const Int num_groups = ceil_div(num_inputs, kGroup);
    char* block = packed + column / kPanel * num_groups * stored_block_bytes(kFormat);
    for (Int group = 0; group < num_groups; ++group, block += stored_block_bytes(kFormat))
        place_group(decode_group(Type, row, group, num_inputs), kFormat, block, group, column % kPanel);
}

void repack(const RepackArgs& args) {
    parallel_for(args.num_threads, args.num_rows, [&](Int i) {
        with_constant<kNumBlockTypes>(args.type - kQ8_0 + 1, [&](auto number) {
            repack_row<kQ8_0 + decltype(number)::value - 1>(args.source + args.rows[i] * args.row_bytes,
                                                            args.num_inputs, args.packed, args.columns[i]);
        });
    });
}

inline float half_at(const void* from) {
    H halves = {};
    halves[0] = read<std::uint16_t>(from);
    return widen_half(halves)[0];
}

// An exponent of 0 gives 0 and not a subnormal number.
template <class Bits>
OUTRIDER_INLINE Bits halved_power_of_two(Bits exponent) {
    return (exponent > 0 ? exponent - 1 : exponent) << 23;
}

// The values of some rows of an embedding table.
void decode_rows(const DecodeRowsArgs& args) {
    const BlockFormat f = format_of(args.type);
    parallel_for(args.num_rows > 16 ? args.num_threads : 1, args.num_rows, [&](Int i) {
        const std::uint8_t* row = args.source + min(max<Int>(args.rows[i], 0), args.table_rows - 1) * args.row_bytes;
        DecodedGroup group = {};
        for (Int first = 0; first < args.num_inputs; first += f.sub_block) {
            if (first % kGroup == 0) group = decode_group(args.type, row, first / kGroup, args.num_inputs);
            const Int sub = first % kGroup / f.sub_block;
            float scale = 0, minimum = 0;
            int zero = f.zero;
            if (is_two_level(f)) {
                scale = half_at(group.upper) * static_cast<std::int8_t>(group.scales[sub]);
                if (f.scales == Scales::kTwoLevelAndMinimum)
                    minimum = -half_at(group.upper + 1) * group.scales[2 + sub];
            } else if (f.scales == Scales::kExponent) {
                const std::uint32_t bits = halved_power_of_two<std::uint32_t>(group.scales[sub]);
                scale = read<float>(&bits);
            } else if (f.source_bytes == 36) {
                const std::uint32_t bits = read<std::uint32_t>(group.scales + 4 * sub) & ~255u;
                scale = read<float>(&bits), zero = static_cast<std::int8_t>(group.scales[4 * sub]);
            } else {
                scale = half_at(group.scales + 2 * sub), minimum = half_at(group.scales + 4 + 2 * sub);
            }
            for (Int at = first; at < first + f.sub_block; ++at) {
                const std::int8_t code = group.codes[at % kGroup];
                const int value = f.table == Table::kNone ? code - zero : kTables[static_cast<int>(f.table)][code];
                args.out[i * args.num_inputs + at] = scale * value + minimum;
            }
        }
    });
}

}  // namespace
}  // namespace outrider
