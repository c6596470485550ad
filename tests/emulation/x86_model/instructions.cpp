// A software model of the AVX-512 and AMX instructions that the kernels use. What would fault ends the process.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#include "immintrin.h"

namespace {

using std::int16_t, std::int32_t, std::int8_t, std::uint16_t, std::uint32_t, std::uint8_t;

void require(bool holds, const char* fault) {
    if (holds) return;
    std::fprintf(stderr, "%s\n", fault);
    std::_Exit(1);
}

template <class To, class From>
To bits_as(const From& from) {
    return __builtin_bit_cast(To, from);
}

template <class Lane, class Vector>
auto lanes(const Vector& vector) {
    return bits_as<std::array<Lane, sizeof(Vector) / sizeof(Lane)>>(vector);
}

template <class Vector, class Lane, class Function>
Vector each_lane(Function function) {
    std::array<Lane, sizeof(Vector) / sizeof(Lane)> out;
    for (unsigned i = 0; i < out.size(); ++i) out[i] = static_cast<Lane>(function(i));
    return bits_as<Vector>(out);
}

}  // namespace

__m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
    return each_lane<__m512, float>([&](int i) { return std::fma(a[i], b[i], c[i]); });
}
__m512 _mm512_cvtph_ps(__m256i a) {
    return each_lane<__m512, float>([in = lanes<uint16_t>(a)](int i) {
        const int exponent = in[i] >> 10 & 31, fraction = in[i] & 1023;
        const float size = exponent == 0    ? fraction * 0x1p-24f
                           : exponent != 31 ? (1024 + fraction) * 0x1p-25f * (1 << exponent)
                           : fraction       ? NAN
                                            : INFINITY;
        return in[i] >> 15 ? -size : size;
    });
}
__m256i _mm512_cvtps_ph(__m512 a, int rounding) {
    require(rounding == _MM_FROUND_TO_NEAREST_INT, "this rounding is not modelled");
    return each_lane<__m256i, uint16_t>([&](int i) {
        const int sign = std::signbit(a[i]) ? 0x8000 : 0;
        if (!std::isfinite(a[i])) return sign | (std::isnan(a[i]) ? 0x7E00 : 0x7C00);
        const int exponent = std::max(std::ilogb(a[i]), -14);
        const int units = std::lrint(std::ldexp(std::fabs(a[i]), 10 - exponent));
        return sign | std::min(((exponent + 14) << 10) + units, 0x7C00);
    });
}
__m512i _mm512_cvtepu16_epi32(__m256i a) {
    return each_lane<__m512i, uint32_t>([in = lanes<uint16_t>(a)](int i) { return in[i]; });
}
__m512i _mm512_cvtepi8_epi32(__m128i a) {
    return each_lane<__m512i, int32_t>([in = lanes<int8_t>(a)](int i) { return in[i]; });
}
__m256i _mm512_cvtepi32_epi16(__m512i a) {
    return each_lane<__m256i, uint16_t>([in = lanes<uint32_t>(a)](int i) { return in[i]; });
}
__m128i _mm512_cvtepi32_epi8(__m512i a) {
    return each_lane<__m128i, uint8_t>([in = lanes<uint32_t>(a)](int i) { return in[i]; });
}
uint16_t _mm512_test_epi32_mask(__m512i a, __m512i b) {
    const auto both = lanes<uint32_t>(a & b);
    uint16_t mask = 0;
    for (int i = 0; i < 16; ++i) mask |= (both[i] != 0) << i;
    return mask;
}
__m512i _mm512_madd_epi16(__m512i a, __m512i b) {
    return each_lane<__m512i, uint32_t>([x = lanes<int16_t>(a), y = lanes<int16_t>(b)](int i) {
        return uint32_t(x[2 * i] * y[2 * i]) + uint32_t(x[2 * i + 1] * y[2 * i + 1]);
    });
}
__m512i _mm512_set1_epi16(short a) {
    return each_lane<__m512i, int16_t>([&](int) { return a; });
}
__m512i _mm512_broadcast_i32x4(__m128i a) {
    return each_lane<__m512i, uint32_t>([x = lanes<uint32_t>(a)](int i) { return x[i % 4]; });
}
__m512i _mm512_shuffle_epi8(__m512i a, __m512i b) {
    return each_lane<__m512i, uint8_t>([x = lanes<uint8_t>(a), y = lanes<uint8_t>(b)](int i) {
        return y[i] & 128 ? 0 : x[i / 16 * 16 + y[i] % 16];
    });
}

// Inline assembly

namespace {

// Operands are in Intel's order: the destination first.
using Operation = __m512i (*)(__m512i, __m512i, __m512i);

__m512i vpdpbusd(__m512i sums, __m512i a, __m512i b) {
    return each_lane<__m512i, uint32_t>(
        [in = lanes<uint32_t>(sums), x = lanes<uint8_t>(a), y = lanes<int8_t>(b)](int i) {
            uint32_t sum = in[i];
            for (int k = 4 * i; k < 4 * i + 4; ++k) sum += x[k] * y[k];
            return sum;
        });
}
__m512i vpmaddubsw(__m512i, __m512i a, __m512i b) {
    return each_lane<__m512i, int16_t>([x = lanes<uint8_t>(a), y = lanes<int8_t>(b)](int i) {
        return std::clamp(x[2 * i] * y[2 * i] + x[2 * i + 1] * y[2 * i + 1], -32768, 32767);
    });
}
__m512i vpaddw(__m512i, __m512i a, __m512i b) {
    return each_lane<__m512i, uint16_t>(
        [x = lanes<uint16_t>(a), y = lanes<uint16_t>(b)](int i) { return x[i] + y[i]; });
}

struct Instruction {
    Operation operation;
    int target, first, second;  // 0 to 3: sum, weights, x, a temporary
};

// Reads `"vpaddw %1, %0, %0\n\t..." : "+v"(sum), ...`, whose operands are in AT&T's order: the destination last.
std::vector<Instruction> parse(const std::string& statement) {
    std::vector<int> variables;
    for (std::size_t open = 0; (open = statement.find('(', open + 1)) != std::string::npos;) {
        const std::string name = statement.substr(open + 1, statement.find(')', open) - open - 1);
        variables.push_back(name == "sum" ? 0 : name == "weights" ? 1 : name == "x" ? 2 : 3);
    }
    std::vector<Instruction> program;
    for (const char* text = statement.c_str() + 1; *text != '"';) {
        char mnemonic[16];
        int target, first, second, length;
        require(std::sscanf(text, "%15s %%%d, %%%d, %%%d%n", mnemonic, &second, &first, &target, &length) == 4,
                "this assembly is not modelled");
        const std::string name = mnemonic;
        require(name == "vpdpbusd" || name == "vpmaddubsw" || name == "vpaddw", "this instruction is not modelled");
        const Operation operation = name == "vpdpbusd" ? vpdpbusd : name == "vpmaddubsw" ? vpmaddubsw : vpaddw;
        program.push_back({operation, variables.at(target), variables.at(first), variables.at(second)});
        text += length + std::strspn(text + length, "\\nt");
    }
    return program;
}

}  // namespace

__m512i run_dot_assembly(const char* statement, __m512i sum, __m512i weights, __m512i x) {
    static const std::vector<Instruction> program = parse(statement);  // a set has one such statement
    __m512i registers[4] = {sum, weights, x};
    for (const auto& [operation, target, first, second] : program)
        registers[target] = operation(registers[target], registers[first], registers[second]);
    return registers[0];
}

// AMX, palette 1

namespace {

constexpr int kNumTiles = 8, kMaxRows = 16, kMaxRowBytes = 64;

struct Tile {
    int rows, row_bytes;  // zero until configured
    uint8_t data[kMaxRows][kMaxRowBytes];
};

thread_local Tile tiles[kNumTiles];

Tile& configured(int tile) {
    require(0 <= tile && tile < kNumTiles && tiles[tile].rows, "#UD: this thread has not configured the tile");
    require(tiles[tile].row_bytes % 4 == 0, "#UD: a tile's rows are not whole double words");
    return tiles[tile];
}

// Sets each sum (m, n) to combine(sum, row m of a, column n of b, the length of both in double words).
template <class Sum, class Element, class Other, class Combine>
void multiply(int sums, int first, int second, Combine combine) {
    require(sums != first && sums != second && first != second, "#UD: a tile is named twice");
    Tile& c = configured(sums);
    const Tile &a = configured(first), &b = configured(second);
    require(c.rows == a.rows && c.row_bytes == b.row_bytes && a.row_bytes == 4 * b.rows, "#UD: tile shapes differ");
    for (int n = 0; n < c.row_bytes / 4; ++n) {
        uint8_t column[kMaxRowBytes];
        for (int k = 0; k < kMaxRows; ++k) std::memcpy(column + 4 * k, b.data[k] + 4 * n, 4);
        for (int m = 0; m < c.rows; ++m) {
            Sum sum;
            std::memcpy(&sum, c.data[m] + 4 * n, 4);
            sum = combine(sum, lanes<Element>(a.data[m]), lanes<Other>(column), b.rows);
            std::memcpy(c.data[m] + 4 * n, &sum, 4);
        }
    }
}

float flush_subnormal(float x) { return std::fabs(x) < 0x1p-126f ? std::copysign(0.f, x) : x; }
float widen(uint16_t bfloat) { return flush_subnormal(bits_as<float>(uint32_t(bfloat) << 16)); }

}  // namespace

void _tile_release() { std::memset(tiles, 0, sizeof tiles); }

void _tile_loadconfig(const void* config) {
    uint8_t bytes[64];
    std::memcpy(bytes, config, sizeof bytes);
    _tile_release();
    if (bytes[0] == 0) return;
    require(bytes[0] == 1, "#GP: unknown palette");
    require(bytes[1] == 0, "a start row is not modelled");
    for (int i = 2; i < 16; ++i) require(bytes[i] == 0, "#GP: a reserved byte is set");
    for (int tile = 0; tile < 16; ++tile) {
        const int row_bytes = bytes[16 + 2 * tile] | bytes[17 + 2 * tile] << 8, rows = bytes[48 + tile];
        require(rows <= kMaxRows && row_bytes <= kMaxRowBytes, "#GP: a tile is too large");
        require((rows == 0) == (row_bytes == 0), "#GP: a tile has rows or columns, but not both");
        if (rows == 0) continue;
        require(tile < kNumTiles, "#GP: the palette has no such tile");
        tiles[tile].rows = rows;
        tiles[tile].row_bytes = row_bytes;
    }
}

void _tile_zero(int tile) { std::memset(configured(tile).data, 0, sizeof(Tile::data)); }

// Loads and stores call the C library's memmove, where AddressSanitizer checks them though this file is built without
// it.
void _tile_loadd(int tile, const void* base, long stride) {
    _tile_zero(tile);
    Tile& to = configured(tile);
    for (int row = 0; row < to.rows; ++row)
        std::memmove(to.data[row], static_cast<const char*>(base) + row * stride, to.row_bytes);
}

void _tile_stored(int tile, void* base, long stride) {
    const Tile& from = configured(tile);
    for (int row = 0; row < from.rows; ++row)
        std::memmove(static_cast<char*>(base) + row * stride, from.data[row], from.row_bytes);
}

void _tile_dpbsud(int sums, int a, int b) {
    multiply<uint32_t, int8_t, uint8_t>(sums, a, b, [](uint32_t sum, const auto& x, const auto& y, int length) {
        for (int k = 0; k < 4 * length; ++k) sum += x[k] * y[k];
        return sum;
    });
}

// Even and odd products are summed apart, then together, then into the tile. Subnormal numbers count as zero.
void _tile_dpbf16ps(int sums, int a, int b) {
    multiply<float, uint16_t, uint16_t>(sums, a, b, [](float sum, const auto& x, const auto& y, int length) {
        float partial[2] = {};
        for (int k = 0; k < 2 * length; ++k)
            partial[k % 2] = flush_subnormal(std::fma(widen(x[k]), widen(y[k]), partial[k % 2]));
        return flush_subnormal(flush_subnormal(sum) + flush_subnormal(partial[0] + partial[1]));
    });
}
