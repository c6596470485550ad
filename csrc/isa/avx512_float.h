// What the AVX-512 sets share.
#pragma once

#include <immintrin.h>

#define OUTRIDER_LANES 16
#include "lanes.h"

namespace outrider {
namespace {

constexpr int kTileRows = 6, kTileCols = 4;

inline F fma(F a, F b, F c) { return _mm512_fmadd_ps(a, b, c); }
inline F widen_half(H h) { return _mm512_cvtph_ps((__m256i)h); }
inline H narrow_half(F f) { return (H)_mm512_cvtps_ph(f, _MM_FROUND_TO_NEAREST_INT); }
inline U widen_bits(H h) { return (U)_mm512_cvtepu16_epi32((__m256i)h); }
inline I widen_bytes(B b) { return (I)_mm512_cvtepi8_epi32((__m128i)b); }
inline H low_halves(U x) { return (H)_mm512_cvtepi32_epi16((__m512i)x); }
inline B low_bytes(I x) { return (B)_mm512_cvtepi32_epi8((__m512i)x); }
inline bool any(I mask) { return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask); }
inline I look_up(Entries table, I bytes) {
    return (I)_mm512_shuffle_epi8(_mm512_broadcast_i32x4((__m128i)table), (__m512i)bytes);
}

}  // namespace
}  // namespace outrider
