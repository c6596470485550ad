// One panel of weights times some rows, on vector registers.
//
// Each output of each row is one chain of operations in input order, whichever tile the row falls in.
#pragma once

#include <type_traits>

#include "packing.h"

namespace outrider {
namespace {

// Two choices that gain on AMD's Zen 3, and that only the AVX2 set makes: scattered prefetches where there are few rows
// and so time to spare, and an integer loop of four steps, since a core that is shared runs short of issue slots first.
#ifdef OUTRIDER_TUNED_FOR_ZEN
constexpr bool kTunedForZen = true;
#else
constexpr bool kTunedForZen = false;
#endif

// Activations in the form that a weight type multiplies: [group][row][kGroup values].
struct Inputs {
    char* values;
    ActivationScale* scales;  // [group][row], for integers
    Int num_rows, num_groups, type;
};

// How far ahead of the block in use weights are requested from memory. The first tile reads a block whole.
constexpr Int prefetch_distance(Int type) { return block_bytes(type) + (kPrefetchLevel == 1 ? 2048 : 12288); }

// The tiles that share a block also share the requests for a later one, so that memory stays busy while they compute.
// With `Near`, lines that were requested into the second level so many bytes ago are also brought into the first.
template <int Lines, int Level, int Scatter, Int Near = 0>
struct Prefetcher {
    static constexpr Int kLead = 40000;
    const char* next;
    Int stride;

    OUTRIDER_INLINE void step() {
        OUTRIDER_UNROLL
        for (int line = 0; line < Lines; ++line) prefetch<Level>(next + 64 * line);
        OUTRIDER_UNROLL
        for (int line = 0; Near && line < Lines; ++line) prefetch<1>(next - Near + 64 * line);
        if constexpr (Scatter == 1) prefetch<2>(scattered(next + kLead));
        next += stride;
    }

    // The scattered lines of four steps at once. That takes fewer instructions, but suits memory a little less.
    OUTRIDER_INLINE void four_steps() const {
        if constexpr (Scatter == 4) {
            const char* first = scattered(next + kLead, ~3);
            OUTRIDER_UNROLL
            for (int stream = 0; stream < 4; ++stream) prefetch<2>(first + (stream << 13));
        }
    }

    // Walks each 32 KB as four interleaved streams. Some processors fetch a sixth faster that way than along one.
    static OUTRIDER_INLINE const char* scattered(const char* address, int mask = ~0) {
        const auto bits = reinterpret_cast<std::uintptr_t>(address), line = bits >> 6 & 511 & mask;
        return reinterpret_cast<const char*>(bits >> 15 << 15 | (line & 3) << 13 | line >> 2 << 6);
    }
};

template <Int WeightType>
struct FloatProduct {
    static constexpr Int kType = WeightType, kInputBytes = 4 * kGroup, kPrefetchSteps = steps_in_block(kType);
    static constexpr int kInputsPerStep = kGroup / steps_in_block(kType);

    static OUTRIDER_INLINE void prepare(const Group& group, const Inputs& inputs, Int at) {
        write(inputs.values + at * kInputBytes, group);
    }

    using Shared = FloatProduct;
    static OUTRIDER_INLINE const char* share(const char* block, char*) { return block; }

    static OUTRIDER_INLINE F weights(const char* step, int input, int col) {
        if constexpr (kType == kFloat32) return read<F>(step + col * sizeof(F));
        if constexpr (kType == kFloat16) return widen_half(read<H>(step + (input * kTileCols + col) * sizeof(H)));
        const U pairs = read<U>(step + col * sizeof(U));
        return (F)(input ? pairs & 0xFFFF0000 : pairs << 16);
    }

    template <int Rows, class Ahead>
    static OUTRIDER_INLINE void tile(const char* block, const Inputs& inputs, Int at, F* sums, Ahead& ahead) {
        const auto* x = reinterpret_cast<const float*>(inputs.values + at * kInputBytes);
        F acc[Rows * kTileCols];
        OUTRIDER_UNROLL
        for (int i = 0; i < Rows * kTileCols; ++i) acc[i] = sums[i];
        OUTRIDER_NO_UNROLL
        for (Int k = 0; k < kGroup; k += kInputsPerStep, block += kStepBytes) {
            ahead.step();
            OUTRIDER_UNROLL
            for (int input = 0; input < kInputsPerStep; ++input) {
                asm volatile("" : "+r"(block));  // reload the pairs: no registers are left to hold them in
                F w[kTileCols];
                OUTRIDER_UNROLL
                for (int col = 0; col < kTileCols; ++col) w[col] = weights(block, input, col);
                OUTRIDER_UNROLL
                for (int row = 0; row < Rows; ++row) {
                    const F value = splat(x[row * kGroup + k + input]);
                    OUTRIDER_UNROLL
                    for (int col = 0; col < kTileCols; ++col)
                        acc[row * kTileCols + col] = fma(w[col], value, acc[row * kTileCols + col]);
                }
            }
        }
        OUTRIDER_UNROLL
        for (int i = 0; i < Rows * kTileCols; ++i) sums[i] = acc[i];
    }
};

// bfloat16 weights by inputs that are rounded to bfloat16, for instructions that multiply pairs of them.
struct BFloatProduct {
    static constexpr Int kType = kBFloat16, kInputBytes = 2 * kGroup, kPrefetchSteps = steps_in_block(kType);

    static OUTRIDER_INLINE void prepare(const Group& group, const Inputs& inputs, Int at) {
        auto* values = reinterpret_cast<BFloat*>(inputs.values + at * kInputBytes);
        for (int i = 0; i < kGroupVectors; ++i) store(values + i * kLanes, group.v[i]);
    }

#ifdef OUTRIDER_PAIRS_SET
    using Shared = BFloatProduct;
    static OUTRIDER_INLINE const char* share(const char* block, char*) { return block; }

    template <int Rows, class Ahead>
    static OUTRIDER_INLINE void tile(const char* block, const Inputs& inputs, Int at, F* sums, Ahead& ahead) {
        const char* x = inputs.values + at * kInputBytes;
        F acc[Rows * kTileCols];
        OUTRIDER_UNROLL
        for (int i = 0; i < Rows * kTileCols; ++i) acc[i] = sums[i];
        OUTRIDER_NO_UNROLL
        for (const char* end = x + kInputBytes; x < end; x += 4, block += kStepBytes) {
            ahead.step();
            I w[kTileCols];
            OUTRIDER_UNROLL
            for (int col = 0; col < kTileCols; ++col) w[col] = read<I>(block + col * sizeof(I));
            OUTRIDER_UNROLL
            for (int row = 0; row < Rows; ++row) {
                const I pair = splat(read<std::int32_t>(x + row * kInputBytes));
                OUTRIDER_UNROLL
                for (int col = 0; col < kTileCols; ++col)
                    acc[row * kTileCols + col] = dot_pairs(acc[row * kTileCols + col], w[col], pair);
            }
        }
        OUTRIDER_UNROLL
        for (int i = 0; i < Rows * kTileCols; ++i) sums[i] = acc[i];
    }
#endif
};

template <Int WeightType>
struct IntegerProduct {
    static constexpr Int kType = WeightType, kInputBytes = kGroup, kSteps = steps_in_block(kType),
                         kPrefetchSteps = kSteps + 1;
    static constexpr int kParts = kType == kInt4 ? 2 : 1;  // of a step, each four inputs

    static OUTRIDER_INLINE void prepare(const Group& group, const Inputs& inputs, Int at) {
        inputs.scales[at] = quantize_activations<kType>(group, inputs.values + at * kInputBytes);
    }

    static OUTRIDER_INLINE I weights(const char* step, int part, int col) {
        const U bytes = read<U>(step + col * sizeof(U));
        return (I)(kType == kInt4 ? bytes >> 4 * part & 0x0F0F0F0F : bytes);
    }

    // Tiles that share an int4 block do not each unpack it: they read it from `buffer`, laid out as int8.
    using Shared = IntegerProduct<kInt8>;
    static OUTRIDER_INLINE const char* share(const char* block, char* buffer) {
        if constexpr (kType == kInt8) return block;
        OUTRIDER_UNROLL
        for (Int i = 0; i < kParts * kSteps; ++i) {
            OUTRIDER_UNROLL
            for (int col = 0; col < kTileCols; ++col)
                write(buffer + i * kStepBytes + col * sizeof(I), weights(block + i / 2 * kStepBytes, i % 2, col));
        }
        std::memcpy(buffer + scales_offset(kInt8), block + scales_offset(kInt4), 2 * kPanel);
        return buffer;
    }

    static OUTRIDER_INLINE F weight_scale(const char* block, int col) {
        return load(reinterpret_cast<const BFloat*>(block + scales_offset(kType)) + col * kLanes);
    }

    static OUTRIDER_INLINE void add_scaled(F& sum, I products, F weight_scale, float step) {
        sum = fma(to_float(products) * weight_scale, splat(step), sum);
    }

    template <int Rows, class Ahead>
    static OUTRIDER_INLINE void tile(const char* block, const Inputs& inputs, Int at, F* sums, Ahead& ahead) {
        const char* x = inputs.values + at * kInputBytes;
        const ActivationScale* scales = inputs.scales + at;
        I acc[Rows][kTileCols];
        OUTRIDER_UNROLL
        for (int row = 0; row < Rows; ++row) {
            OUTRIDER_UNROLL
            for (int col = 0; col < kTileCols; ++col) acc[row][col] = splat(scales[row].start);
        }
        const auto multiply = [&](Int step) __attribute__((always_inline)) {
            ahead.step();
            OUTRIDER_UNROLL
            for (int part = 0; part < kParts; ++part) {
                const char* bytes = block + step * kStepBytes;
                if (part && Rows > 4) asm volatile("" : "+r"(bytes));  // reload: no registers are left to hold them
                I w[kTileCols];
                OUTRIDER_UNROLL
                for (int col = 0; col < kTileCols; ++col) w[col] = weights(bytes, part, col);
                OUTRIDER_UNROLL
                for (int row = 0; row < Rows; ++row) {
                    const I four = splat(read<std::int32_t>(x + row * kGroup + 4 * (kParts * step + part)));
                    OUTRIDER_UNROLL
                    for (int col = 0; col < kTileCols; ++col) acc[row][col] = dot(acc[row][col], w[col], four);
                }
            }
        };
        constexpr Int kUnrolled = kTunedForZen && (Rows > 2 || kType == kInt4) ? 4 : 1;
        OUTRIDER_NO_UNROLL
        for (Int first = 0; first < kSteps; first += kUnrolled) {
            ahead.four_steps();
            OUTRIDER_UNROLL
            for (Int step = 0; step < kUnrolled; ++step) multiply(first + step);
        }
        ahead.four_steps();
        ahead.step();
        F weight_scales[kTileCols];
        OUTRIDER_UNROLL
        for (int col = 0; col < kTileCols; ++col) weight_scales[col] = weight_scale(block, col);
        OUTRIDER_UNROLL
        for (int row = 0; row < Rows; ++row) {
            OUTRIDER_UNROLL
            for (int col = 0; col < kTileCols; ++col)
                add_scaled(sums[row * kTileCols + col], finish_dot(acc[row][col]), weight_scales[col],
                           scales[row].step);
        }
    }
};

// The rows are cut into tiles of Rows, and then of Rows - 1, so that no tile is nearly empty.
template <class Product, int Rows, int Lines, bool Shares = true>
__attribute__((noinline)) void multiply_tiles(const char* block, const Inputs inputs, F* sums, Int num_tiles) {
    constexpr Int kBytes = block_bytes(Product::kType);
    constexpr int kLevel = kBytes > 8192 ? 2 : kPrefetchLevel;  // two larger blocks would fill the first level
    const Int full_rows = (inputs.num_rows - num_tiles * (Rows - 1)) * Rows;
    // With AVX-512, two or three tiles each unpack a block sooner than one could store it for all.
    constexpr bool kUnpacksOnce = Shares && !(kLanes == 16 && 2 * 64 * Lines == kStepBytes);
    using Tiles = std::conditional_t<kUnpacksOnce, typename Product::Shared, Product>;
    const Int stride = ceil_div(kBytes, (Shares ? num_tiles : 1) * Tiles::kPrefetchSteps);
    constexpr int kScatter = !kTunedForZen || Shares || Rows > 5 ? 0 : Rows > 2 || Product::kType == kInt4 ? 4 : 1;
    constexpr Int kNear =
        Shares && kLanes == 16 && kLevel == 2 && kBytes < 8192 ? prefetch_distance(Product::kType) - kBytes : 0;
    alignas(64) char buffer[block_bytes(kInt8)];
    for (Int group = 0; group < inputs.num_groups; ++group, block += kBytes) {
        Prefetcher<Lines, kLevel, kScatter, kNear> ahead{block + prefetch_distance(Product::kType), stride};
        const Int at = group * inputs.num_rows;
        const char* weights = kUnpacksOnce ? Product::share(block, buffer) : block;
        Int row = 0;
        for (; row < full_rows; row += Rows)
            Tiles::template tile<Rows>(weights, inputs, at + row, sums + row * kTileCols, ahead);
        if constexpr (Shares) {
            for (; row < inputs.num_rows; row += Rows - 1)
                Tiles::template tile<Rows - 1>(weights, inputs, at + row, sums + row * kTileCols, ahead);
        }
    }
}

// AMD's cores with AVX-512 have two vector pipes that the multiplications leave idle. There, any number of tiles each
// unpack an int4 block sooner than one could store it for all.
template <class Product>
OUTRIDER_INLINE bool unpacks_in_every_tile() {
#ifdef __AVX512VNNI__
    return Product::kType == kInt4 && __builtin_cpu_is("amd");
#else
    return false;
#endif
}

template <class Product>
struct OnVectors : Product {
    struct Session {
        explicit Session(const Inputs&) {}
    };

    // Adds to sums[row][kTileCols].
    static void multiply(const char* panel, const Inputs& inputs, F* sums) {
        constexpr int kLines = kStepBytes / 64;
        const Int num_tiles = ceil_div(inputs.num_rows, kTileRows);
        with_constant<kTileRows>(ceil_div(inputs.num_rows, num_tiles), [&](auto rows) {
            constexpr int kRows = decltype(rows)::value;
            if (num_tiles == 1) return multiply_tiles<Product, kRows, kLines, false>(panel, inputs, sums, num_tiles);
            if constexpr (2 * kRows > kTileRows) {
                if (num_tiles < 4 || unpacks_in_every_tile<Product>())
                    return multiply_tiles<Product, kRows, (kLines + 1) / 2>(panel, inputs, sums, num_tiles);
                multiply_tiles<Product, kRows, (kLines + 3) / 4>(panel, inputs, sums, num_tiles);
            }
        });
    }
};

}  // namespace
}  // namespace outrider
