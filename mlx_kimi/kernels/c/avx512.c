// The kernels for AVX-512 with VBMI and VNNI.
#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push( \
    __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vbmi,avx512vnni,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,avx512vbmi,avx512vnni,fma,f16c,prefer-vector-width=512")
#endif
#include "common.h"
#include "x86_bytes.h"

#define EXPORT(name) name##_avx512
enum { LANES = 16, TILE_TOKENS = 6 };
typedef float vf __attribute__((vector_size(64), aligned(1)));
typedef int32_t vi __attribute__((vector_size(64), aligned(1)));

INLINE vi lane_min(vi a, vi b) { return (vi)_mm512_min_epi32((__m512i)a, (__m512i)b); }
INLINE vi lane_max(vi a, vi b) { return (vi)_mm512_max_epi32((__m512i)a, (__m512i)b); }

INLINE __m512i lane_numbers(void) { return _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15); }
INLINE __m512i u8_to_i32(const u8 *p) { return _mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)p)); }

INLINE vf load_f16(const u8 *p) { return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)p)); }
INLINE vf load_bf16(const u8 *p) {
  return (vf)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)p)), 16);
}
INLINE vf load_u8(const u8 *p) { return _mm512_cvtepi32_ps(u8_to_i32(p)); }
INLINE vf load_powers(const u8 *p) { return (vf)_mm512_slli_epi32(u8_to_i32(p), 23); }

// Each lane takes the two bytes that hold its code, and shifts it down.
INLINE vf load_codes(const u8 *row, long col, long bits) {
  __m512i start = _mm512_mullo_epi32(lane_numbers(), _mm512_set1_epi32(bits)), byte = _mm512_srli_epi32(start, 3);
  __m512i pairs = _mm512_add_epi32(_mm512_mullo_epi32(byte, _mm512_set1_epi32(0x101)), _mm512_set1_epi32(0x100));
  __m128i bytes = _mm_maskz_loadu_epi8((1 << 2 * bits) - 1, row + col / 8 * bits);
  __m512i words = _mm512_permutexvar_epi8(pairs, _mm512_zextsi128_si512(bytes));
  __m512i shifted = _mm512_srlv_epi32(words, start & _mm512_set1_epi32(7));
  return _mm512_cvtepi32_ps(shifted & _mm512_set1_epi32((1 << bits) - 1));
}

// Loads sixteen nibbles, and looks each one up in a table of sixteen floats.
INLINE vf look_up_nibbles(const u8 *p, vf table) {
  int64_t word;
  memcpy(&word, p, 8);
  __m512i nibbles = _mm512_multishift_epi64_epi8(_mm512_slli_epi32(lane_numbers(), 2), _mm512_set1_epi64(word));
  return _mm512_permutexvar_ps(nibbles, table);
}

INLINE vf load_affine4(const u8 *p, float scale, float bias) {
  return look_up_nibbles(p, (vf){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * scale + bias);
}

INLINE vf load_mxfp4(const u8 *p, float scale) {
  return look_up_nibbles(p, (vf){0, .5f, 1, 1.5f, 2, 3, 4, 6, -0.f, -.5f, -1, -1.5f, -2, -3, -4, -6} * scale);
}

INLINE vf load_vectors(const float *first, const float *second, long col) {
  (void)col;
  return _mm512_insertf32x8(_mm512_castps256_ps512(_mm256_loadu_ps(first)), _mm256_loadu_ps(second), 1);
}

INLINE float4 sum_each(vf a, vf b, vf c, vf d) {
  __m512d ab = (__m512d)(_mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b));
  __m512d cd = (__m512d)(_mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d));
  __m512 quarters = (__m512)_mm512_unpacklo_pd(ab, cd) + (__m512)_mm512_unpackhi_pd(ab, cd);
  __m256 halves = _mm512_castps512_ps256(quarters) + _mm512_extractf32x8_ps(quarters, 1);
  return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}

INLINE vf nibble_products(const u8 *codes, const Planes *x) {
  __m512i pairs = _mm512_loadu_si512(codes), nibble = _mm512_set1_epi8(15), sums = {0};
  __asm__("" : "+v"(pairs));  // Without this, the codes are loaded twice, across cache lines.
  __m512i even = pairs & nibble, odd = _mm512_srli_epi32(pairs, 4) & nibble;
  UNROLL for (int plane = 0; plane < 3; plane++) {
    if (plane) sums = _mm512_slli_epi32(sums, 8);
    sums = _mm512_dpbusd_epi32(sums, even, _mm512_load_si512(x->even_and_odd[plane][0]));
    sums = _mm512_dpbusd_epi32(sums, odd, _mm512_load_si512(x->even_and_odd[plane][1]));
  }
  return _mm512_cvtepi32_ps(sums);
}

#define HAS_NIBBLE_PRODUCTS
#define HAS_VQ_TABLES
#include "kernels.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
