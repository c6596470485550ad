// What the two 256-bit sets share.
#pragma once

#include <immintrin.h>

#define OUTRIDER_LANES 8
#define OUTRIDER_TUNED_FOR_ZEN
#include "lanes.h"

namespace outrider {
namespace {

constexpr int kTileRows = 6, kTileCols = 2;
constexpr int kPrefetchLevel = 1;
constexpr int kWeightOffset = 128;

inline F fma(F a, F b, F c) { return _mm256_fmadd_ps(a, b, c); }
inline F widen_half(H h) { return _mm256_cvtph_ps((__m128i)h); }
inline H narrow_half(F f) { return (H)_mm256_cvtps_ph(f, _MM_FROUND_TO_NEAREST_INT); }
inline U widen_bits(H h) { return (U)_mm256_cvtepu16_epi32((__m128i)h); }
inline I widen_bytes(B b) { return (I)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((long long)b)); }
inline H low_halves(U x) {
    const __m256i low = (__m256i)(x & 0xFFFF);
    return (H)_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
}
inline B low_bytes(I x) {
    const __m128i halves = (__m128i)low_halves((U)x & 0xFF);
    return (B)_mm_cvtsi128_si64(_mm_packus_epi16(halves, halves));
}
inline bool any(I mask) { return _mm256_movemask_ps((__m256)mask); }
inline I look_up(Entries table, I bytes) {
    return (I)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)table), (__m256i)bytes);
}

}  // namespace
}  // namespace outrider
