// Stands in for the compiler's header, so that the real AVX-512 and AMX sets build and run on any processor.
// It declares only what they use. instructions.cpp says what each instruction does.
#pragma once

#include <cstdint>

typedef float __m512 __attribute__((vector_size(64)));
typedef long long __m512i __attribute__((vector_size(64)));
typedef long long __m256i __attribute__((vector_size(32)));
typedef long long __m128i __attribute__((vector_size(16)));

constexpr int _MM_FROUND_TO_NEAREST_INT = 0;

__m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c);
__m512 _mm512_cvtph_ps(__m256i a);
__m256i _mm512_cvtps_ph(__m512 a, int rounding);
__m512i _mm512_cvtepu16_epi32(__m256i a);
__m512i _mm512_cvtepi8_epi32(__m128i a);
__m256i _mm512_cvtepi32_epi16(__m512i a);
__m128i _mm512_cvtepi32_epi8(__m512i a);
std::uint16_t _mm512_test_epi32_mask(__m512i a, __m512i b);
__m512i _mm512_madd_epi16(__m512i a, __m512i b);
__m512i _mm512_set1_epi16(short a);
__m512i _mm512_broadcast_i32x4(__m128i a);
__m512i _mm512_shuffle_epi8(__m512i a, __m512i b);

void _tile_loadconfig(const void* config);
void _tile_release();
void _tile_zero(int tile);
void _tile_loadd(int tile, const void* base, long stride);
void _tile_stored(int tile, void* base, long stride);
void _tile_dpbsud(int sums, int a, int b);
void _tile_dpbf16ps(int sums, int a, int b);

// The inline assembly in `dot` is interpreted from its own text, so a wrong order of operands gives wrong sums here
// too. A macro with arguments leaves `asm volatile(...)` alone.
__m512i run_dot_assembly(const char* statement, __m512i sum, __m512i weights, __m512i x);
#define asm(...) sum = (I)run_dot_assembly(#__VA_ARGS__, (__m512i)sum, (__m512i)weights, (__m512i)x)
