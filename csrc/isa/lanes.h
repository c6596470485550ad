// Vector types of OUTRIDER_LANES lanes.
//
// Beside them, an instruction set's header supplies:
//   kTileRows, kTileCols   the accumulators that fit in registers: rows by vectors (an even number)
//   fma, any, and the conversions widen_half, narrow_half, widen_bits, widen_bytes, low_halves and low_bytes
//   kPrefetchLevel         the cache, 1 or 2, that streamed data is prefetched into
//   dot(sum, weights, x)   adds four int8 products to each lane
//   dot_signed(sum, w, x)  with narrow sums: like `dot`, for signed weights and into int32 lanes
//   dot_pairs(sum, w, x)   with OUTRIDER_PAIRS_SET: adds two bfloat16 products to each lane
//   look_up(table, bytes)  replaces each byte, which is below 16, by that entry of a table
//   finish_dot(sum)        the lanes as int32
//   kWeightOffset          added to int8 weights, for instructions that want one side unsigned
//   kNarrowSums            whether `dot` keeps two 16-bit sums in each lane (see quantize.h)
//
// Kernel code sits in unnamed namespaces and uses no library templates. Otherwise the linker could keep one set's
// copy of an inline function and run it on a processor that lacks its instructions.
#pragma once

#include <cstdint>

namespace outrider {
namespace {

constexpr int kLanes = OUTRIDER_LANES;

typedef float F __attribute__((vector_size(4 * kLanes)));
typedef std::int32_t I __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t U __attribute__((vector_size(4 * kLanes)));
typedef std::uint16_t H __attribute__((vector_size(2 * kLanes)));
typedef std::int8_t B __attribute__((vector_size(kLanes)));
typedef std::uint8_t Entries __attribute__((vector_size(16)));

}  // namespace
}  // namespace outrider
