// Metal's functions, for threads that run as the fibers of fibers.c. This follows msl.h.
extern "C" {
void emulator_barrier(int line);
uint emulator_lane();
void emulator_count_turn();
// Shares four values with the SIMD-group, and returns all lanes' values once every lane has called it.
__global float4* emulator_exchange(float a, float b, float c, float d, int line);
float expf(float), logf(float), tanhf(float), sqrtf(float);
}

namespace metal {
template <class T> T max(T a, T b) { return a > b ? a : b; }
template <class T> T min(T a, T b) { return a < b ? a : b; }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

inline void threadgroup_barrier(mem_flags, int line = __builtin_LINE()) { emulator_barrier(line); }
inline void simdgroup_barrier(mem_flags, int line = __builtin_LINE()) { emulator_exchange(0, 0, 0, 0, line); }

inline float simd_shuffle_xor(float value, ushort mask, int line = __builtin_LINE()) {
  return emulator_exchange(value, 0, 0, 0, line)[emulator_lane() ^ mask].x;
}

inline float simd_sum(float value, int line = __builtin_LINE()) {
  __global float4* lanes = emulator_exchange(value, 0, 0, 0, line);
  float sums[32];
  for (int i = 0; i < 32; i++) sums[i] = lanes[i].x;
  for (int n = 16; n; n /= 2)
    for (int i = 0; i < n; i++) sums[i] = sums[2 * i] + sums[2 * i + 1];
  return sums[0];
}

inline float simd_max(float value, int line = __builtin_LINE()) {
  __global float4* lanes = emulator_exchange(value, 0, 0, 0, line);
  for (int i = 0; i < 32; i++) value = max(value, float(lanes[i].x));
  return value;
}

inline uint simd_min(uint value, int line = __builtin_LINE()) {
  __global float4* lanes = emulator_exchange(as_type<float>(value), 0, 0, 0, line);
  for (int i = 0; i < 32; i++) value = min(value, as_type<uint>(float(lanes[i].x)));
  return value;
}

// The lane that holds element (row, column) of a matrix. Apple does not document this layout, so a test runs one of
// MLX's kernels, which is known to work with the real one.
inline uint lane_holding(uint row, uint column) { return row / 4 * 16 + column / 4 * 8 + row % 4 * 2 + column / 2 % 2; }

typedef simdgroup_matrix<float, 8, 8> simdgroup_float8x8;
__attribute__((noinline)) inline void simdgroup_multiply_accumulate(
    thread simdgroup_float8x8& d, thread const simdgroup_float8x8& a, thread const simdgroup_float8x8& b,
    thread const simdgroup_float8x8& c, int line = __builtin_LINE()) {
  __global float4* lanes = emulator_exchange(a.elements.x, a.elements.y, b.elements.x, b.elements.y, line);
  const uint lane = emulator_lane(), row = lane / 16 * 4 + lane / 2 % 4, column = lane / 8 % 2 * 4 + lane % 2 * 2;
  d.elements = c.elements;
#pragma clang loop unroll(full)
  for (uint k = 0; k < 8; k++) d.elements += lanes[lane_holding(row, k)][k % 2] * lanes[lane_holding(k, column)].zw;
}

namespace precise {
inline float exp(float x) { return expf(x); }
inline float log(float x) { return logf(x); }
inline float tanh(float x) { return tanhf(x); }
inline float rsqrt(float x) { return 1.0f / sqrtf(x); }
}  // namespace precise
}  // namespace metal
