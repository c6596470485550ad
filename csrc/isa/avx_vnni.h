// AVX2 with AVX-VNNI (Intel's 12th generation and later, which has no AVX-512).
#pragma once

#include "avx2_float.h"

namespace outrider {
namespace {

constexpr bool kNarrowSums = false;

inline I dot(I sum, I weights, I x) {
    // The prefix asks for AVX-VNNI's encoding, and not for AVX-512's of the same instruction.
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(x));
    return sum;
}
inline I finish_dot(I sum) { return sum; }

}  // namespace
}  // namespace outrider
