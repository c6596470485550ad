// Armv8.2 NEON with the dot product extension.
#pragma once

#include <arm_neon.h>

#define OUTRIDER_LANES 4
#include "lanes.h"

namespace outrider {
namespace {

constexpr int kTileRows = 6, kTileCols = 4;
constexpr int kPrefetchLevel = 2;
constexpr int kWeightOffset = 0;
constexpr bool kNarrowSums = false;

inline F fma(F a, F b, F c) { return (F)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }
inline F widen_half(H h) { return (F)vcvt_f32_f16((float16x4_t)h); }
inline H narrow_half(F f) { return (H)vcvt_f16_f32((float32x4_t)f); }
inline U widen_bits(H h) { return (U)vmovl_u16((uint16x4_t)h); }
inline I widen_bytes(B b) { return (I)vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_s32((std::int32_t)b)))); }
inline H low_halves(U x) { return (H)vmovn_u32((uint32x4_t)x); }
inline B low_bytes(I x) { return __builtin_convertvector(x, B); }
inline bool any(I mask) { return vmaxvq_u32((uint32x4_t)mask); }

inline I dot(I sum, I weights, I x) { return (I)vdotq_s32((int32x4_t)sum, (int8x16_t)weights, (int8x16_t)x); }
inline I finish_dot(I sum) { return sum; }
inline I look_up(Entries table, I bytes) { return (I)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)bytes); }

}  // namespace
}  // namespace outrider
