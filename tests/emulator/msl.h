// The part of the Metal Shading Language that our kernels use, on clang's C++ for OpenCL.
// That dialect has address spaces, so the compiler enforces Metal's rules about them.
// Convert vectors as float4(v): here (float4)v would reinterpret the bits.
#pragma OPENCL EXTENSION cl_khr_fp16 : enable

typedef unsigned char uchar, uint8_t;
typedef unsigned short ushort, uint16_t;
typedef unsigned int uint, uint32_t;
typedef unsigned long ulong, uint64_t, size_t;
typedef int int32_t;
typedef half float16_t;
struct bfloat16_t { ushort bits; };  // kernels only pass its address on

template <class T, int N> using vec = T __attribute__((ext_vector_type(N)));
typedef vec<float, 2> float2;
typedef vec<float, 4> float4;
typedef vec<half, 4> half4;
typedef vec<uint, 3> uint3;

template <int N, class S> vec<float, N> make_vector(vec<S, N> other) {
  return __builtin_convertvector(other, vec<float, N>);
}
template <int N> vec<float, N> make_vector(float all) { return all; }
template <int N, class... Rest> vec<float, N> make_vector(float a, float b, Rest... rest) {
  static_assert(2 + sizeof...(Rest) == N);
  return vec<float, N>{a, b, float(rest)...};
}
#define float2(...) make_vector<2>(__VA_ARGS__)
#define float4(...) make_vector<4>(__VA_ARGS__)

extern "C" {
void emulator_barrier(int line);
__global uint* emulator_exchange(uint value, int line);  // every lane's value, once all have given theirs
float expf(float), logf(float), tanhf(float), sqrtf(float);
}

namespace metal {
enum class mem_flags { mem_none, mem_device, mem_threadgroup };

template <class T, class S> T as_type(S value) { return __builtin_bit_cast(T, value); }
template <class T> T max(T a, T b) { return a > b ? a : b; }
template <class T> T min(T a, T b) { return a < b ? a : b; }

inline float dot(float4 a, float4 b) {
  float4 c = a * b;
  return c.x + c.y + c.z + c.w;
}

inline void threadgroup_barrier(mem_flags, int line = __builtin_LINE()) { emulator_barrier(line); }

inline float simd_sum(float value, int line = __builtin_LINE()) {
  __global uint* lanes = emulator_exchange(as_type<uint>(value), line);
  float sums[32];
  for (int i = 0; i < 32; i++) sums[i] = as_type<float>(lanes[i]);
  for (int n = 16; n; n /= 2)
    for (int i = 0; i < n; i++) sums[i] = sums[2 * i] + sums[2 * i + 1];
  return sums[0];
}

namespace precise {
inline float exp(float x) { return expf(x); }
inline float log(float x) { return logf(x); }
inline float tanh(float x) { return tanhf(x); }
inline float rsqrt(float x) { return 1.0f / sqrtf(x); }
}  // namespace precise
}  // namespace metal
using namespace metal;

#define device __global
#define threadgroup __local
#define thread __private
// `constant` is an OpenCL keyword already. These are not Metal, or are reserved there:
#pragma clang poison double vertex fragment visible
