// Any processor, through the compiler's generic vectors.
#pragma once

#ifndef OUTRIDER_LANES
#define OUTRIDER_LANES 4
#endif
#include "lanes.h"

namespace outrider {
namespace {

constexpr int kTileRows = kLanes == 4 ? 2 : 6, kTileCols = 4;
constexpr int kPrefetchLevel = 2;
constexpr int kWeightOffset = 128;
constexpr bool kNarrowSums = false;

inline F fma(F a, F b, F c) { return a * b + c; }
inline U widen_bits(H h) { return __builtin_convertvector(h, U); }
inline I widen_bytes(B b) { return __builtin_convertvector(b, I); }
inline H low_halves(U x) { return __builtin_convertvector(x, H); }
inline B low_bytes(I x) { return __builtin_convertvector(x, B); }

// Both conversions handle finite values only.
inline F widen_half(H h) {
    const U bits = widen_bits(h);
    const U exponent = bits & 0x7C00;
    const F normal = (F)(((bits & 0x7FFF) << 13) + (112 << 23));
    const F subnormal = __builtin_convertvector((I)(bits & 0x3FF), F) * 0x1p-24f;
    return (F)((U)(exponent == 0 ? subnormal : normal) | (bits & 0x8000) << 16);
}

inline H narrow_half(F f) {
    const U size = (U)f & 0x7FFFFFFF;
    const U normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    const U subnormal = (U)((F)size + 0.5f) - 0x3F000000;  // the sum's last bit is worth 2^-24
    return low_halves((size < (113 << 23) ? subnormal : normal) | ((U)f >> 16 & 0x8000));
}

inline bool any(I mask) {
    int found = 0;
    for (int lane = 0; lane < kLanes; ++lane) found |= mask[lane];
    return found;
}

inline I dot(I sum, I weights, I x) {
    // An unsigned byte times a signed byte fits in 16 bits, and every processor multiplies those quickly.
    typedef std::int16_t Signed __attribute__((vector_size(sizeof(I))));
    typedef std::uint16_t Unsigned __attribute__((vector_size(sizeof(I))));
    const I even = (I)((Signed)((Unsigned)weights & 0xFF) * ((Signed)((Unsigned)x << 8) >> 8));
    const I odd = (I)((Signed)((Unsigned)weights >> 8) * ((Signed)x >> 8));
    return sum + ((I)((U)even << 16) >> 16) + (even >> 16) + ((I)((U)odd << 16) >> 16) + (odd >> 16);
}
inline I finish_dot(I sum) { return sum; }
__attribute__((noinline)) inline I look_up(Entries table, I bytes) {
    typedef std::uint8_t Bytes __attribute__((vector_size(sizeof(I))));
    Bytes found = (Bytes)bytes;
    for (unsigned i = 0; i < sizeof found; ++i) found[i] = table[found[i]];
    return (I)found;
}

}  // namespace
}  // namespace outrider
