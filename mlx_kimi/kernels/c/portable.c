// The kernels for any processor, and the checks for which of the other instruction sets this processor supports.
#include "common.h"

#define EXPORT(name) name##_portable
enum { LANES = 4, TILE_TOKENS = 3 };
typedef float4 vf;
typedef int32_t vi __attribute__((vector_size(16), aligned(1)));

INLINE vi lane_min(vi a, vi b) { return b ^ ((a ^ b) & (a < b)); }
INLINE vi lane_max(vi a, vi b) { return a ^ ((a ^ b) & (a < b)); }

#define EACH_LANE(value)                            \
  vf lanes;                                         \
  UNROLL for (int i = 0; i < LANES; i++) lanes[i] = (value); \
  return lanes

INLINE vf load_f16(const u8 *p) { EACH_LANE(number_at(F16, p, i)); }
INLINE vf load_bf16(const u8 *p) { EACH_LANE(number_at(BF16, p, i)); }
INLINE vf load_u8(const u8 *p) { EACH_LANE(p[i]); }
INLINE vf load_powers(const u8 *p) { EACH_LANE(from_bits((uint32_t)p[i] << 23)); }

INLINE vf load_codes(const u8 *row, long col, long bits) {
  uint64_t eight = eight_codes(row + col / 8 * bits, bits);
  EACH_LANE(eight >> (col % 8 + i) * bits & ((1 << bits) - 1));
}

INLINE vf load_affine4(const u8 *p, float scale, float bias) { EACH_LANE((p[i / 2] >> i % 2 * 4 & 15) * scale + bias); }

INLINE vf load_mxfp4(const u8 *p, float scale) {
  static const float values[16] = {0, .5f, 1, 1.5f, 2, 3, 4, 6, -0.f, -.5f, -1, -1.5f, -2, -3, -4, -6};
  EACH_LANE(values[p[i / 2] >> i % 2 * 4 & 15] * scale);
}

INLINE vf load_vectors(const float *first, const float *second, long col) {
  (void)second;
  return *(const vf *)(first + col % 8);
}

INLINE float4 sum_each(vf a, vf b, vf c, vf d) {
  const vf all[4] = {a, b, c, d};
  EACH_LANE((all[i][0] + all[i][1]) + (all[i][2] + all[i][3]));
}

INLINE float half_at(const u8 *p) { return number_at(F16, p, 0); }

INLINE bytes32 repeat_16_bytes(const u8 *p) {
  bytes32 both;
  memcpy(&both, p, 16), memcpy((u8 *)&both + 16, p, 16);
  return both;
}

INLINE bytes32 shuffled(bytes16 table, bytes32 indices) {
  for (int i = 0; i < 32; i++) indices[i] = table[indices[i]];
  return indices;
}

#include "kernels.h"

int runs_portable(void) { return 1; }

#ifdef __x86_64__
int runs_avx2(void) { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

int runs_avx512(void) {
  return __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512vnni");
}
#endif
