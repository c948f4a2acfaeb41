// This header precedes every kernel, and follows the #defines that specialize the kernel.
//
// The kernels use only constructs that MLX's kernels also use, and that the tests' emulator can check.
// Threadgroup arrays are declared at a body's outermost scope, and every pointer names its address space.
// Matrix shapes and token counts are inputs and not #defines, so one compiled kernel serves them all.

// An array that a loop indexes stays in registers only if the loop is unrolled, which a `break` would prevent.
#define UNROLL _Pragma("clang loop unroll(full)")

#define KIND_F32 0
#define KIND_F16 1
#define KIND_BF16 2

#define BYTES(array) ((const device uchar*)(array))

// Loads element i of an array of floating-point numbers whose type is `kind`.
inline float load_number(int kind, const device uchar* numbers, ulong i) {
  if (kind == KIND_F32) return ((const device float*)numbers)[i];
  if (kind == KIND_F16) return float(((const device half*)numbers)[i]);
  return as_type<float>(uint(((const device ushort*)numbers)[i]) << 16);
}

// Returns the address of element i of an array of floating-point numbers whose type is `kind`.
inline const device uchar* advance(int kind, const device uchar* numbers, ulong i) {
  return numbers + i * (kind == KIND_F32 ? 4 : 2);
}

// Returns the bits of the nearest bfloat16, with ties to even.
inline ushort bfloat16_bits(float value) {
  const uint bits = as_type<uint>(value);
  return value == value ? ushort((bits + 0x7fffu + (bits >> 16 & 1u)) >> 16) : ushort(0x7fc0);
}

inline void store_number(int kind, device uchar* numbers, ulong i, float value) {
  if (kind == KIND_F32) ((device float*)numbers)[i] = value;
  if (kind == KIND_F16) ((device half*)numbers)[i] = half(value);
  if (kind == KIND_BF16) ((device ushort*)numbers)[i] = bfloat16_bits(value);
}

// Activations are read as X_KIND and written as Y_KIND, so that 16-bit ones need no dispatch to cast them.
#define LOAD(array, i) load_number(X_KIND, BYTES(array), i)
#define STORE(array, i, value) store_number(Y_KIND, (device uchar*)(array), i, value)

inline float4 four_at(const device float* p) { return float4(p[0], p[1], p[2], p[3]); }

inline float logistic(float x) { return 1.0f / (1.0f + metal::precise::exp(-x)); }

// Returns cap · tanh(x / cap), or x if the cap is 0. Beyond 15, tanh is 1 but some GPUs give NaN, so it is clamped.
inline float capped(float x, float cap) {
  if (cap == 0.0f) return x;
  float ratio = x / cap;
  return cap * metal::precise::tanh(ratio > 15.0f ? 15.0f : ratio < -15.0f ? -15.0f : ratio);
}

// SiTU, or SwiGLU when both caps are 0. `caps` holds the gate's cap, the up's cap and a limit that clips both.
inline float activate(float gate, float up, const constant float* caps) {
  const float limit = caps[2];
  if (limit != 0.0f) {
    gate = gate > limit ? limit : gate;
    up = up > limit ? limit : up < -limit ? -limit : up;
  }
  return capped(gate, caps[0]) * logistic(gate) * capped(up, caps[1]);
}

// Sums a value over each group of `lanes` neighbouring threads of a SIMD-group. All of them get the sum.
template <uint lanes> inline float lane_sum(float value) {
  UNROLL for (uint distance = 1; distance < lanes; distance *= 2) value += simd_shuffle_xor(value, ushort(distance));
  return value;
}

// Sums two values over a threadgroup of 256 threads. All of them get both sums. `shared` must hold 16 floats.
inline float2 group_sums(float a, float b, threadgroup float* shared, uint t) {
  a = simd_sum(a);
  b = simd_sum(b);
  if (t % 32 == 0) {
    shared[t / 32] = a;
    shared[8 + t / 32] = b;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  float2 sums = float2(0.0f);
  UNROLL for (uint i = 0; i < 8; i++) sums += float2(shared[i], shared[8 + i]);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return sums;
}
