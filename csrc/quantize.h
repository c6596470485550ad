// Quantisation of one group of 64 weights or activations.
//
// Both sides are first multiplied by the same Hadamard matrix. That leaves their dot product alone (up to a factor
// of 64) and spreads an outlier over the whole group, where it no longer sets the step for its neighbours.
//
// Without VNNI, x86 multiplies bytes into 16-bit lanes, and widening each product costs half as much again. So those
// sets keep "narrow sums": the 32 products of a group that meet in one 16-bit lane are added there, and widened once.
// The sum cannot overflow, by Cauchy-Schwarz: the scale keeps the Euclidean length of each side's 32 values at most
// 178, rounding adds at most sqrt(32) / 2, and 180.83^2 < 2^15. Partial sums may wrap, which the total undoes.
// int4 needs no such limit, since 32 * 8 * 127 < 2^15.
#pragma once

#include "vector.h"

namespace outrider {
namespace {

constexpr int kGroupVectors = kGroup / kLanes;
constexpr float kNarrowLength = 178;
constexpr int kNibbleOffset = 8;
// The int4 grids that are tried: each puts the value of greatest size this many steps below zero.
constexpr float kInt4Reaches[] = {7.0f, 7.4f, 7.8f, 8.15f, 8.5f, 8.9f, 9.4f, 10.0f};

struct Group {
    F v[kGroupVectors];
};

template <class T>
OUTRIDER_INLINE Group load_group(const T* row, Int start, Int size) {
    T padded[kGroup];
    const T* from = row + start;
    if (__builtin_expect(size - start < kGroup, 0)) {
        std::memset(padded, 0, sizeof padded);
        from = static_cast<const T*>(std::memcpy(padded, from, (size - start) * sizeof(T)));
    }
    Group group;
    OUTRIDER_UNROLL
    for (int i = 0; i < kGroupVectors; ++i) group.v[i] = load(from + i * kLanes);
    return group;
}

OUTRIDER_INLINE void multiply_group(Group& group, const float* factors, Int start, Int size) {
    const Group other = load_group(factors, start, size);
    OUTRIDER_UNROLL
    for (int i = 0; i < kGroupVectors; ++i) group.v[i] *= other.v[i];
}

template <int Distance = 1>
OUTRIDER_INLINE void rotate(Group& group) {
    if constexpr (Distance < kLanes) {
        const F sign = (lane_numbers() & Distance) == 0 ? splat(1.f) : splat(-1.f);
        OUTRIDER_UNROLL
        for (F& v : group.v) v = fma(v, sign, swap_lanes<Distance>(v));
    } else {
        constexpr int kApart = Distance / kLanes;
        OUTRIDER_UNROLL
        for (int i = 0; i < kGroupVectors; ++i) {
            if (i & kApart) continue;
            const F a = group.v[i], b = group.v[i + kApart];
            group.v[i] = a + b;
            group.v[i + kApart] = a - b;
        }
    }
    if constexpr (2 * Distance < kGroup) rotate<2 * Distance>(group);
}

// The least step at which the rotated group meets every limit.
template <bool IsActivation, bool Narrow = kNarrowSums>
OUTRIDER_INLINE float step_of(const Group& group) {
    F largest = {}, squares = {};
    OUTRIDER_UNROLL
    for (const F& v : group.v) {
        F size = abs(v);
        // vpmaddubsw saturates the sum of two neighbouring products, whose weights reach 255.
        if constexpr (Narrow && IsActivation) size += swap_lanes<1>(size);
        largest = max(largest, size);
        squares = fma(v, v, squares);
    }
    float step = max_lanes(largest) * (1.f / 127);
    if constexpr (Narrow) {
        squares = fold<2>(squares, kAdd);  // bit 1 of an input's index picks its 16-bit lane
        step = max(step, __builtin_sqrtf(max<float>(squares[0], squares[2])) * (1 / kNarrowLength));
    }
    // Rotation spreads a NaN or an infinity to every value, so one of them is enough to pass it on to the outputs.
    return max(step, 1e-15f) + group.v[0][0] * 0;
}

// Writes 64 bytes and returns their step.
OUTRIDER_INLINE BFloat quantize_weights(Group group, char* out) {
    rotate(group);
    const float needed = step_of<false>(group);
    const std::uint32_t rounded_up = (read<std::uint32_t>(&needed) + 0xFFFF) & 0xFFFF0000;
    const float inverse = 1 / read<float>(&rounded_up);
    OUTRIDER_UNROLL
    for (int i = 0; i < kGroupVectors; ++i)
        write(out + i * kLanes, low_bytes(round_to_int(group.v[i] * inverse) + kWeightOffset));
    return {static_cast<std::uint16_t>(rounded_up >> 16)};
}

// Writes 64 bytes from 0 to 15, and returns their step. Sixteen levels are so few that it pays to search for the grid
// of least squared error, which may clip. The step's sign turns the grid's longer side towards the greatest value.
inline BFloat quantize_weights_to_int4(Group group, char* out) {
    rotate(group);
    F high = {}, low = {};
    OUTRIDER_UNROLL
    for (const F& v : group.v) high = max(high, v), low = max(low, -v);
    const float above = max_lanes(high), below = max(max_lanes(low), 1e-15f);
    const float unit = 1 / (above > below ? -above : below);
    const auto level = [](F scaled) {
        return min(max(scaled, splat(-8.f)), splat(7.f)) + 0x1.8p23f - 0x1.8p23f;  // rounded
    };
    OUTRIDER_UNROLL
    for (F& v : group.v) v *= unit;
    float best_reach = kInt4Reaches[0], best_fit = 0, best_step = 0;
    for (const float reach : kInt4Reaches) {
        F products = {}, squares = {};
        OUTRIDER_UNROLL
        for (const F& v : group.v) {
            const F levels = level(v * reach);
            products = fma(levels, v, products);
            squares = fma(levels, levels, squares);
        }
        const float product = sum_lanes(products), step = product / max(sum_lanes(squares), 1.f);
        const bool better = product * step > best_fit;
        best_reach = better ? reach : best_reach;
        best_step = better ? step : best_step;
        best_fit = better ? product * step : best_fit;
    }
    OUTRIDER_UNROLL
    for (int i = 0; i < kGroupVectors; ++i)
        write(out + i * kLanes, low_bytes((round_to_int(level(group.v[i] * best_reach)) + kNibbleOffset) & 15));
    BFloat steps[kLanes];
    store(steps, splat(best_step / unit + group.v[0][0] * 0));
    return steps[0];
}

struct ActivationScale {
    float step;          // includes the 1 / 64 that undoes both rotations
    std::int32_t start;  // the value that a lane's sum starts from, which cancels the weights' offset
};

template <Int WeightType>
OUTRIDER_INLINE ActivationScale quantize_activations(Group group, char* out) {
    constexpr int kOffset = WeightType == kInt4 ? kNibbleOffset : kWeightOffset;
    rotate(group);
    const float step = step_of < true, kNarrowSums && WeightType == kInt8 > (group), inverse = 1 / step;
    U total = {};
    OUTRIDER_UNROLL
    for (int i = 0; i < kGroupVectors; ++i) {
        const I values = round_to_int(group.v[i] * inverse);
        total += (U)values;
        write(out + i * kLanes, low_bytes(values));
    }
    const U start = fold < kNarrowSums ? 2 : 0 > (total, kAdd) * static_cast<std::uint32_t>(-kOffset);
    return {step / kGroup, static_cast<std::int32_t>(kNarrowSums ? (start[0] & 0xFFFF) | start[2] << 16 : start[0])};
}

}  // namespace
}  // namespace outrider
