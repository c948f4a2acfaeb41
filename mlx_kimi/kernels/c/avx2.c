// The kernels for AVX2 with FMA.
#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif
#include "common.h"
#include "x86_bytes.h"

#define EXPORT(name) name##_avx2
enum { LANES = 8, TILE_TOKENS = 3 };
typedef float vf __attribute__((vector_size(32), aligned(1)));
typedef int32_t vi __attribute__((vector_size(32), aligned(1)));

INLINE vi lane_min(vi a, vi b) { return (vi)_mm256_min_epi32((__m256i)a, (__m256i)b); }
INLINE vi lane_max(vi a, vi b) { return (vi)_mm256_max_epi32((__m256i)a, (__m256i)b); }

INLINE __m256i u8_to_i32(const u8 *p) { return _mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)p)); }

INLINE vf load_f16(const u8 *p) { return _mm256_cvtph_ps(_mm_loadu_si128((const void *)p)); }
INLINE vf load_bf16(const u8 *p) {
  return (vf)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)p)), 16);
}
INLINE vf load_u8(const u8 *p) { return _mm256_cvtepi32_ps(u8_to_i32(p)); }
INLINE vf load_powers(const u8 *p) { return (vf)_mm256_slli_epi32(u8_to_i32(p), 23); }

INLINE vf load_codes(const u8 *row, long col, long bits) {
  uint64_t eight = eight_codes(row + col / 8 * bits, bits);
  __m256i halves = _mm256_setr_m128i(_mm_set1_epi32(eight), _mm_set1_epi32(eight >> 4 * bits));
  __m256i shifts = _mm256_mullo_epi32(_mm256_setr_epi32(0, 1, 2, 3, 0, 1, 2, 3), _mm256_set1_epi32(bits));
  return _mm256_cvtepi32_ps(_mm256_srlv_epi32(halves, shifts) & _mm256_set1_epi32((1 << bits) - 1));
}

// Returns a vector with nibble i in the low bits of lane i. The higher bits hold other nibbles.
INLINE __m256i spread_nibbles(const u8 *p) {
  int32_t word;
  memcpy(&word, p, 4);
  return _mm256_srlv_epi32(_mm256_set1_epi32(word), _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
}

INLINE vf load_affine4(const u8 *p, float scale, float bias) {
  return _mm256_cvtepi32_ps(spread_nibbles(p) & _mm256_set1_epi32(15)) * scale + bias;
}

// A code's top bit is its sign. The whole code is XORed into the result, so the table has the other bits pre-flipped.
INLINE vf load_mxfp4(const u8 *p, float scale) {
  __m256i flips = _mm256_slli_epi32(_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7), 28);
  __m256i table = (__m256i)((vf){0, .5f, 1, 1.5f, 2, 3, 4, 6} * scale) ^ flips;
  __m256i codes = spread_nibbles(p);
  return (vf)(_mm256_permutevar8x32_epi32(table, codes) ^ _mm256_slli_epi32(codes, 28));
}

INLINE vf load_vectors(const float *first, const float *second, long col) {
  (void)second, (void)col;
  return *(const vf *)first;
}

INLINE float4 sum_each(vf a, vf b, vf c, vf d) {
  __m256 sums = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
  return _mm256_castps256_ps128(sums) + _mm256_extractf128_ps(sums, 1);
}

INLINE vf nibble_products(const u8 *codes, const Planes *x) {
  __m256i nibble = _mm256_set1_epi8(15), nibbles[4], sums = {0};
  UNROLL for (int i = 0; i < 4; i++)
    nibbles[i] = _mm256_srli_epi32(_mm256_loadu_si256((const __m256i *)codes + i % 2), i / 2 * 4) & nibble;
  UNROLL for (int plane = 0; plane < 3; plane++) {
    __m256i sums16 = {0};
    UNROLL for (int i = 0; i < 4; i++)
      sums16 = _mm256_add_epi16(sums16, _mm256_maddubs_epi16(nibbles[i], ((const __m256i *)x)[4 * plane + i]));
    sums = _mm256_add_epi32(_mm256_slli_epi32(sums, 8), _mm256_madd_epi16(sums16, _mm256_set1_epi16(1)));
  }
  return _mm256_cvtepi32_ps(sums);
}

#define HAS_NIBBLE_PRODUCTS
#include "kernels.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
