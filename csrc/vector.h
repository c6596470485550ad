// Vector arithmetic, written once on top of an instruction set's header.
#pragma once

#include <cmath>
#include <cstring>
#include <utility>

#include "kernels.h"

#define OUTRIDER_INLINE inline __attribute__((always_inline))
#define OUTRIDER_UNROLL _Pragma("GCC unroll 32")
#define OUTRIDER_UNROLL_TWICE _Pragma("GCC unroll 2")
#define OUTRIDER_NO_UNROLL _Pragma("GCC unroll 1")

namespace outrider {
namespace {

constexpr float kInfinity = __builtin_inff();

struct Half {
    std::uint16_t bits;
};
struct BFloat {
    std::uint16_t bits;
};

template <class T>
OUTRIDER_INLINE T min(T a, T b) {
    return b < a ? b : a;
}
template <class T>
OUTRIDER_INLINE T max(T a, T b) {
    return b > a ? b : a;
}

template <class V>
OUTRIDER_INLINE V read(const void* from) {
    V value;
    std::memcpy(&value, from, sizeof value);
    return value;
}
template <class V>
OUTRIDER_INLINE void write(void* to, V value) {
    std::memcpy(to, &value, sizeof value);
}

OUTRIDER_INLINE F splat(float x) { return x - F{}; }
OUTRIDER_INLINE I splat(std::int32_t x) { return x + I{}; }
OUTRIDER_INLINE F abs(F x) { return (F)((U)x & 0x7FFFFFFF); }
OUTRIDER_INLINE F to_float(I x) { return __builtin_convertvector(x, F); }

// Nearest, ties to even, for magnitudes below 2^22.
OUTRIDER_INLINE I round_to_int(F x) { return (I)((U)(x + 0x1.8p23f) - 0x4B400000); }

OUTRIDER_INLINE F load(const float* from) { return read<F>(from); }
OUTRIDER_INLINE F load(const Half* from) { return widen_half(read<H>(from)); }
OUTRIDER_INLINE F load(const std::int8_t* from) { return to_float(widen_bytes(read<B>(from))); }
OUTRIDER_INLINE F load(const BFloat* from) { return (F)(widen_bits(read<H>(from)) << 16); }

OUTRIDER_INLINE void store(float* to, F x) { write(to, x); }
OUTRIDER_INLINE void store(Half* to, F x) {  // saturates, so that the cache never holds an infinity
    write(to, narrow_half(min(splat(65504.f), max(splat(-65504.f), x))));
}
OUTRIDER_INLINE void store(BFloat* to, F x) { write(to, low_halves(((U)x + 0x7FFF + ((U)x >> 16 & 1)) >> 16)); }

// Loads the first `count` lanes, however many that is, and takes the others from `fill`.
OUTRIDER_INLINE F load_some(const float* from, Int count, float fill = 0) {
    if (__builtin_expect(count >= kLanes, 1)) return load(from);
    float padded[kLanes];
    for (Int lane = 0; lane < kLanes; ++lane) padded[lane] = lane < count ? from[lane] : fill;
    return load(padded);
}
OUTRIDER_INLINE void store_some(float* to, Int count, F x) {
    if (__builtin_expect(count >= kLanes, 1)) return store(to, x);
    float padded[kLanes];
    store(padded, x);
    for (Int lane = 0; lane < count; ++lane) to[lane] = padded[lane];
}

template <int... Lane>
OUTRIDER_INLINE I lane_numbers(std::integer_sequence<int, Lane...>) {
    return I{Lane...};
}
OUTRIDER_INLINE I lane_numbers() { return lane_numbers(std::make_integer_sequence<int, kLanes>{}); }

template <int Distance, class V, int... Lane>
OUTRIDER_INLINE V swap_lanes(V x, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
    return __builtin_shufflevector(x, x, (Lane ^ Distance)...);
#else
    return __builtin_shuffle(x, I{(Lane ^ Distance)...});
#endif
}
// Exchanges lane i with lane i ^ Distance.
template <int Distance, class V>
OUTRIDER_INLINE V swap_lanes(V x) {
    return swap_lanes<Distance>(x, std::make_integer_sequence<int, kLanes>{});
}

// Combines all lanes in a fixed order. Lanes whose numbers differ in the bit `Apart` are not combined.
template <int Apart = 0, int Distance = kLanes / 2, class V, class Combine>
OUTRIDER_INLINE V fold(V x, Combine combine) {
    if constexpr (Distance == 0) {
        return x;
    } else {
        return fold<Apart, Distance / 2>(Distance == Apart ? x : combine(x, swap_lanes<Distance>(x)), combine);
    }
}
constexpr auto kAdd = [](auto a, auto b) { return a + b; };
OUTRIDER_INLINE float sum_lanes(F x) { return fold(x, kAdd)[0]; }
OUTRIDER_INLINE float max_lanes(F x) {
    return fold(x, [](F a, F b) { return max(a, b); })[0];
}

// For arguments up to 80. Exactly zero below -64, and for NaN, so that no subnormal number reaches a later product and
// stalls it. One exponential is a long chain of dependent steps, so several take their steps in turn.
template <int N>
OUTRIDER_INLINE void exp_each(F (&x)[N]) {
    F rounded[N], rest[N], series[N];
    OUTRIDER_UNROLL
    for (int i = 0; i < N; ++i) {
        rounded[i] = fma(x[i], splat(1.44269504f), splat(0x1.8p23f));  // its low bits are the power of two
        const F power = rounded[i] - 0x1.8p23f;
        rest[i] = fma(power, splat(2.12194440e-4f), fma(power, splat(-0.693359375f), x[i]));  // ln 2 in two parts
        series[i] = splat(1.f / 5040);
    }
    constexpr float kTerms[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f};
    OUTRIDER_UNROLL
    for (int term = 0; term < 7; ++term) {
        OUTRIDER_UNROLL
        for (int i = 0; i < N; ++i) series[i] = fma(series[i], rest[i], splat(kTerms[term]));
    }
    OUTRIDER_UNROLL
    for (int i = 0; i < N; ++i) x[i] = x[i] >= -64.f ? (F)((U)series[i] + ((U)rounded[i] << 23)) : F{};
}

OUTRIDER_INLINE F exp(F x) {
    F one[] = {min(x, splat(80.f))};
    exp_each(one);
    return one[0];
}

// What RMS normalisation multiplies a row by.
inline float inverse_rms(const float* x, Int size, float eps) {
    F squares = {};
    for (Int i = 0; i < size; i += kLanes) {
        const F v = load_some(x + i, size - i);
        squares = fma(v, v, squares);
    }
    return 1 / __builtin_sqrtf(sum_lanes(squares) / size + eps);
}

template <int N>
struct Constant {
    static constexpr int value = N;
};

// Calls `body` with `n`, which lies in 1..Most, as a compile-time constant.
template <int Most, class Body>
OUTRIDER_INLINE void with_constant(Int n, Body body) {
    if constexpr (Most > 1) {
        if (n < Most) return with_constant<Most - 1>(n, body);
    }
    body(Constant<Most>{});
}

template <int Level = kPrefetchLevel>
OUTRIDER_INLINE void prefetch(const void* address) {
    __builtin_prefetch(address, 0, 4 - Level);
}

}  // namespace
}  // namespace outrider
