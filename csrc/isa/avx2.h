// AVX2 with FMA and F16C.
#pragma once

#include "avx2_float.h"

namespace outrider {
namespace {

constexpr bool kNarrowSums = true;

inline __attribute__((always_inline)) I dot(I sum, I weights, I x) {
    // A sum that is known to be zero saves the first addition.
    if (__builtin_constant_p(sum[0]) && !sum[0]) return (I)_mm256_maddubs_epi16((__m256i)weights, (__m256i)x);
    // As intrinsics, GCC reorders these sums into a tree and spills the accumulators.
    I products;
    asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(weights), "x"(x));
    return sum;
}
inline I finish_dot(I sum) { return (I)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1)); }
inline I dot_signed(I sum, I weights, I x) {
    const __m256i sizes = _mm256_abs_epi8((__m256i)weights), signed_x = _mm256_sign_epi8((__m256i)x, (__m256i)weights);
    sum += finish_dot((I)_mm256_maddubs_epi16(sizes, signed_x));
    asm("" : "+x"(sum));  // keeps the sums in order, as above
    return sum;
}

}  // namespace
}  // namespace outrider
