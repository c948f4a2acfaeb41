// The types of the Metal Shading Language that our kernels use, on clang's C++ for OpenCL.
// That dialect has address spaces, so the compiler enforces Metal's rules about them.
// Convert vectors as float4(v): here (float4)v would reinterpret the bits.
#pragma OPENCL EXTENSION cl_khr_fp16 : enable

typedef unsigned char uchar, uint8_t;
typedef unsigned short ushort, uint16_t;
typedef unsigned int uint, uint32_t;
typedef unsigned long ulong, uint64_t, size_t;
typedef int int32_t;
typedef long int64_t;
typedef half float16_t;

struct bfloat16_t {
  ushort bits;
  explicit operator float() const __global { return __builtin_bit_cast(float, uint(bits) << 16); }
  explicit operator float() const __constant { return __builtin_bit_cast(float, uint(bits) << 16); }
};

namespace metal {
template <class T, int N> using vec = T __attribute__((ext_vector_type(N)));
}
typedef metal::vec<float, 2> float2;
typedef metal::vec<float, 4> float4;
typedef metal::vec<half, 2> half2;
typedef metal::vec<half, 4> half4;
typedef metal::vec<uchar, 4> uchar4;
typedef metal::vec<short, 2> short2;
typedef metal::vec<ushort, 2> ushort2;
typedef metal::vec<uint, 2> uint2;
typedef metal::vec<uint, 3> uint3;
typedef metal::vec<uint, 4> uint4;

template <class T, int N, class S> constexpr metal::vec<T, N> make_vector(metal::vec<S, N> other) {
  return __builtin_convertvector(other, metal::vec<T, N>);
}
template <class T, int N> constexpr metal::vec<T, N> make_vector(T all) { return all; }
template <class T, int N, class... Rest> constexpr metal::vec<T, N> make_vector(T a, T b, Rest... rest) {
  static_assert(2 + sizeof...(Rest) == N);
  return metal::vec<T, N>{a, b, T(rest)...};
}
#define float2(...) make_vector<float, 2>(__VA_ARGS__)
#define float4(...) make_vector<float, 4>(__VA_ARGS__)
#define uchar4(...) make_vector<uchar, 4>(__VA_ARGS__)
#define short2(...) make_vector<short, 2>(__VA_ARGS__)
#define ushort2(...) make_vector<ushort, 2>(__VA_ARGS__)

namespace metal {
enum class mem_flags { mem_none, mem_device, mem_threadgroup };

template <class T, class S> T as_type(S value) { return __builtin_bit_cast(T, value); }
inline uint popcount(uint value) { return __builtin_popcount(value); }

inline float dot(float4 a, float4 b) {
  float4 c = a * b;
  return c.x + c.y + c.z + c.w;
}

// Each lane holds two of its elements.
template <class T, int ROWS, int COLS> struct simdgroup_matrix {
  static_assert(ROWS == 8 && COLS == 8);
  vec<T, 2> elements;
  __private vec<T, 2>& thread_elements() __private { return elements; }
};
}  // namespace metal
using namespace metal;

#define device __global
#define threadgroup __local
#define thread __private
// `constant` is an OpenCL keyword already. These are not Metal, or are reserved there:
#pragma clang poison double vertex fragment visible
