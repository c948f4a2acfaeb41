// The types and helpers that all instruction sets share. kernels/native.py mirrors these types.
//
// Each kernel is written once, in a header, using a few vector primitives. avx512.c, avx2.c and portable.c each define
// those primitives and then include kernels.h. No result depends on the number of threads: it has the same bits however
// its tasks were divided among them.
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

enum Kind { F32, F16, BF16, AFFINE, MXFP4, VQ, GGML, MXFP8, NVFP4 };

// Pointers to the arrays of one packed matrix.
typedef struct {
  const u8 *codes, *scales, *biases;  // Affine codes without biases are centered on zero.
  const float *codebook;              // [stage][1 << bits][8]
} Parts;

// The encoding and shape of a packed matrix.
typedef struct {
  long kind, rows, cols;
  long bits;              // The bits in an affine code or a VQ index.
  long group;             // The number of columns that share a scale.
  long scale_kind;        // F32, F16 or BF16.
  long stages;            // The number of VQ codebooks.
  long type;              // GGUF only: GGUF's number for the block encoding.
  long input_bits;        // GGUF only: the bits to which an input may be rounded, 16 or 24.
  const uint64_t *table;  // GGUF only: the sign masks, followed by the encoding's grid if it has one.
} MatrixLayout;

// 128 inputs as 24-bit integers, split into three planes of signed bytes. The most significant plane comes first.
typedef struct {
  int8_t even_and_odd[3][2][64];
} ALIGNED Planes;

// Calls task(job, i) for every i below count, on all cores, and returns when all have finished.
void parallel_for(long count, void (*task)(const void *job, long index), const void *job);

// Returns the calling thread's scratch memory, which a task may use until it returns.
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

// Loads eight codes of 2 to 6 bits each, which take up `bits` bytes.
INLINE uint64_t eight_codes(const u8 *p, long bits) {
  uint16_t first, middle, last;  // These overlap if there are fewer than six bytes.
  memcpy(&first, p, 2), memcpy(&middle, p + (bits - 1) / 2, 2), memcpy(&last, p + bits - 2, 2);
  return first | (uint64_t)middle << 8 * ((bits - 1) / 2) | (uint64_t)last << 8 * (bits - 2);
}

// Loads one F32, F16 or BF16 number, at any alignment.
INLINE float number_at(long kind, const u8 *numbers, long index) {
  if (kind == F32) {
    uint32_t bits;
    memcpy(&bits, numbers + 4 * index, 4);
    return from_bits(bits);
  }
  uint16_t half;
  memcpy(&half, numbers + 2 * index, 2);
  if (kind == BF16) return from_bits((uint32_t)half << 16);
  float magnitude = from_bits((uint32_t)(half & 0x7fff) << 13) * 0x1p112f;  // This is right for subnormals too.
  uint32_t special = (half & 0x7c00) == 0x7c00 ? 0x7f800000 : 0;
  return from_bits(to_bits(magnitude) | special | (uint32_t)(half & 0x8000) << 16);
}
