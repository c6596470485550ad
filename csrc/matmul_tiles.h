// One panel of weights times some rows, on AMX tiles.
//
// Tiles 0 to 3 hold the sums of 16 rows by the panel's 64 outputs, tile 4 the rows, and tiles 5 to 7 weights. Sixteen
// steps of a packed block are already in the order that the tile instructions expect. Tiles always span 16 rows; rows
// do not mix, so whatever lies past the last one only yields sums that nobody reads.
#pragma once

#include "matmul_vectors.h"

namespace outrider {
namespace {

constexpr Int kAmxRows = 16;
static_assert(kPanel == 64);

// GCC's tile intrinsics do not tell the optimiser which memory they touch.
OUTRIDER_INLINE void memory_barrier(const void* memory) { asm volatile("" : : "r"(memory) : "memory"); }

class TileSession {
  public:
    explicit TileSession(const Inputs&) {
        struct alignas(64) {
            std::uint8_t palette, start_row, reserved[14];
            std::uint16_t row_bytes[16];
            std::uint8_t rows[16];
        } config = {};
        config.palette = 1;
        for (int tile = 0; tile < 8; ++tile) {
            config.row_bytes[tile] = 64;
            config.rows[tile] = kAmxRows;
        }
        memory_barrier(&config);
        _tile_loadconfig(&config);
        memory_barrier(&config);
    }
    ~TileSession() { _tile_release(); }
};

// Tile numbers must be literals, hence a macro.
#define OUTRIDER_TILE_PRODUCTS(instruction, x, x_stride, weights) \
    _tile_loadd(4, x, x_stride);                                  \
    _tile_loadd(5, weights, kStepBytes);                          \
    instruction(0, 4, 5);                                         \
    _tile_loadd(6, weights + 64, kStepBytes);                     \
    instruction(1, 4, 6);                                         \
    _tile_loadd(7, weights + 128, kStepBytes);                    \
    instruction(2, 4, 7);                                         \
    _tile_loadd(5, weights + 192, kStepBytes);                    \
    instruction(3, 4, 5)

OUTRIDER_INLINE void zero_tiles() {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
}

template <class V>
OUTRIDER_INLINE void store_tiles(V* sums) {
    memory_barrier(sums);
    _tile_stored(0, sums, kStepBytes);
    _tile_stored(1, sums + 1, kStepBytes);
    _tile_stored(2, sums + 2, kStepBytes);
    _tile_stored(3, sums + 3, kStepBytes);
    memory_barrier(sums);
}

OUTRIDER_INLINE void prefetch_range(const char* start, Int bytes) {
    for (Int i = 0; i < bytes; i += 64) prefetch(start + i);
}

template <Int Type>
struct IntegersOnTiles : IntegerProduct<Type> {
    using Session = TileSession;
    using Product = IntegerProduct<Type>;

    static void multiply(const char* block, const Inputs& inputs, F* sums) {
        // Integer sums are exact and both routes scale them alike, so this choice cannot change a bit.
        if (inputs.num_rows <= kTileRows) return OnVectors<Product>::multiply(block, inputs, sums);
        constexpr Int kBytes = block_bytes(Type);
        const Int share = ceil_div(kBytes, inputs.num_rows);
        I products[kAmxRows * kTileCols];
        alignas(64) char buffer[block_bytes(kInt8)];
        for (Int group = 0; group < inputs.num_groups; ++group, block += kBytes) {
            F weight_scales[kTileCols];
            for (int col = 0; col < kTileCols; ++col) weight_scales[col] = Product::weight_scale(block, col);
            const char* weights = Product::share(block, buffer);
            memory_barrier(weights);
            const Int at = group * inputs.num_rows;
            for (Int first = 0; first < inputs.num_rows; first += kAmxRows) {
                zero_tiles();
                OUTRIDER_TILE_PRODUCTS(_tile_dpbsud, inputs.values + (at + first) * kGroup, kGroup, weights);
                store_tiles(products);
                for (Int row = first; row < min(first + kAmxRows, inputs.num_rows); ++row) {
                    prefetch_range(block + prefetch_distance(Type) + row * share, share);
                    const ActivationScale scale = inputs.scales[at + row];
                    OUTRIDER_UNROLL
                    for (int col = 0; col < kTileCols; ++col) {
                        const I exact = products[(row - first) * kTileCols + col] + scale.start;
                        Product::add_scaled(sums[row * kTileCols + col], exact, weight_scales[col], scale.step);
                    }
                }
            }
        }
    }
};

struct BFloatOnTiles : BFloatProduct {
    using Session = TileSession;

    static void multiply(const char* panel, const Inputs& inputs, F* sums) {
        constexpr Int kHalfBlock = block_bytes(kBFloat16) / 2;
        for (Int first = 0; first < inputs.num_rows; first += kAmxRows) {
            zero_tiles();
            for (Int half = 0; half < 2 * inputs.num_groups; ++half) {
                const char* weights = panel + half * kHalfBlock;
                const char* x = inputs.values + (half / 2 * inputs.num_rows + first) * kInputBytes + half % 2 * 64;
                if (first == 0) prefetch_range(weights + prefetch_distance(kType), kHalfBlock);
                OUTRIDER_TILE_PRODUCTS(_tile_dpbf16ps, x, kInputBytes, weights);
            }
            store_tiles(sums + first * kTileCols);
        }
    }
};

}  // namespace
}  // namespace outrider
