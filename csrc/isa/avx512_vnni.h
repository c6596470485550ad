// AVX-512 with VNNI (Cascade Lake, Zen 4 and later).
//
// With OUTRIDER_PAIRS_SET, the same build also gives the set for AVX-512 BF16, which differs in one matmul.
#pragma once

#include "avx512_float.h"

namespace outrider {
namespace {

constexpr int kPrefetchLevel = 2;
constexpr int kWeightOffset = 128;
constexpr bool kNarrowSums = false;

inline I dot(I sum, I weights, I x) {
    // As an intrinsic, GCC 12 copies each accumulator to another register and back.
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
    return sum;
}
inline I finish_dot(I sum) { return sum; }

#ifdef OUTRIDER_PAIRS_SET
inline F dot_pairs(F sum, I weights, I x) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
    return sum;
}
#endif

}  // namespace
}  // namespace outrider
