// AVX-512 without VNNI (Skylake).
#pragma once

#include "avx512_float.h"

namespace outrider {
namespace {

constexpr int kPrefetchLevel = 1;
constexpr int kWeightOffset = 128;
constexpr bool kNarrowSums = true;

inline I dot(I sum, I weights, I x) {
    // As intrinsics, GCC reorders these sums into a tree and spills the accumulators.
    I products;
    asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(weights), "v"(x));
    return sum;
}
inline I finish_dot(I sum) { return (I)_mm512_madd_epi16((__m512i)sum, _mm512_set1_epi16(1)); }
inline I dot_signed(I sum, I weights, I x) {
    typedef std::int8_t Signed __attribute__((vector_size(64)));
    typedef std::uint8_t Bytes __attribute__((vector_size(64)));
    const auto negative = (Signed)weights < 0;
    const Bytes w = (Bytes)weights, values = (Bytes)x;
    return sum + finish_dot(dot(I{}, (I)(negative ? -w : w), (I)(negative ? -values : values)));
}

}  // namespace
}  // namespace outrider
