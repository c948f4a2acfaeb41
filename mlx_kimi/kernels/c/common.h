// What every instruction set shares. kernels/native.py mirrors these types.
//
// Each kernel is written once, in a header, over the few vector primitives that avx512.c, avx2.c and
// portable.c define before they include kernels.h. Nothing here depends on the number of threads:
// a result has the same bits however its tasks were shared out.
#pragma once

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define ALIGNED __attribute__((aligned(64)))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

typedef uint8_t u8;
typedef float float4 __attribute__((vector_size(16), aligned(1)));

typedef u8 bytes16 __attribute__((vector_size(16), aligned(1)));
typedef u8 bytes32 __attribute__((vector_size(32), aligned(1)));

enum Kind { F32, F16, BF16, AFFINE, MXFP4, VQ, GGML };

typedef struct {
  const u8 *codes, *scales, *biases;  // affine codes without biases are centered on zero
  const float *codebook;  // [stage][1 << bits][8]
} Parts;

typedef struct {
  long kind, rows, cols;
  long bits;        // of an affine code or a VQ index
  long group;       // columns that share a scale
  long scale_kind;  // F32, F16 or BF16
  long stages;
  long type, input_bits;  // of GGUF's blocks: which they are, and whether 16 bits of an input are enough, or 24
  const uint64_t *table;
} Form;

// 128 inputs as 24-bit integers: three planes of signed bytes, the highest first.
typedef struct {
  int8_t even_and_odd[3][2][64];
} ALIGNED Planes;

// Calls task(job, i) for every i below count, on all cores, and returns when all have finished.
void parallel_for(long count, void (*task)(const void *job, long index), const void *job);

// Memory for one task, private to its thread.
enum { SCRATCH_FLOATS = 1 << 18 };
float *scratch(void);

INLINE float from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, 4);
  return value;
}

INLINE uint32_t to_bits(float value) {
  uint32_t bits;
  memcpy(&bits, &value, 4);
  return bits;
}

// Eight codes of 2 to 6 bits, which are as many bytes.
INLINE uint64_t eight_codes(const u8 *p, long bits) {
  uint16_t first, middle, last;  // they overlap where there are fewer than six bytes
  memcpy(&first, p, 2), memcpy(&middle, p + (bits - 1) / 2, 2), memcpy(&last, p + bits - 2, 2);
  return first | (uint64_t)middle << 8 * ((bits - 1) / 2) | (uint64_t)last << 8 * (bits - 2);
}

// One F32, F16 or BF16 number, at any alignment.
INLINE float number_at(long kind, const u8 *numbers, long index) {
  if (kind == F32) {
    uint32_t bits;
    memcpy(&bits, numbers + 4 * index, 4);
    return from_bits(bits);
  }
  uint16_t half;
  memcpy(&half, numbers + 2 * index, 2);
  if (kind == BF16) return from_bits((uint32_t)half << 16);
  float magnitude = from_bits((uint32_t)(half & 0x7fff) << 13) * 0x1p112f;  // subnormals too
  uint32_t special = (half & 0x7c00) == 0x7c00 ? 0x7f800000 : 0;
  return from_bits(to_bits(magnitude) | special | (uint32_t)(half & 0x8000) << 16);
}
