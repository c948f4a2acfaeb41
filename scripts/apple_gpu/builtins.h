// Metal's functions as OpenCL's, which Mesa compiles. This follows the emulator's msl.h.
#pragma OPENCL FP_CONTRACT ON

size_t get_local_id(uint), get_group_id(uint);
float fma(float, float, float), fmax(float, float), fmin(float, float), floor(float);
float native_exp(float), native_log(float), native_recip(float), native_rsqrt(float);
__attribute__((convergent)) void barrier(uint);
__attribute__((convergent)) float sub_group_reduce_add(float);
__attribute__((convergent)) float sub_group_reduce_max(float);
__attribute__((convergent)) uint sub_group_reduce_min(uint);
__attribute__((convergent)) float sub_group_broadcast(float, uint);

#define simd_sum sub_group_reduce_add
#define simd_max sub_group_reduce_max
#define simd_min sub_group_reduce_min
// The GPU has one instruction for this shuffle, as for a broadcast. Mesa does not use it, and takes twelve.
#define simd_shuffle_xor sub_group_broadcast

namespace metal {
template <class T> T max(T a, T b) { return a > b ? a : b; }
template <class T> T min(T a, T b) { return a < b ? a : b; }
inline float max(float a, float b) { return fmax(a, b); }
inline float min(float a, float b) { return fmin(a, b); }
inline void threadgroup_barrier(mem_flags) { barrier(1); }

// Mesa has no matrix instruction. This keeps the same registers alive, and `floor` marks it in the listing.
typedef simdgroup_matrix<float, 8, 8> simdgroup_float8x8;
inline void simdgroup_multiply_accumulate(thread simdgroup_float8x8& d, thread const simdgroup_float8x8& a,
                                          thread const simdgroup_float8x8& b, thread const simdgroup_float8x8& c) {
  d.elements.x = fma(a.elements.x, b.elements.y, c.elements.x);
  d.elements.y = floor(fma(a.elements.y, b.elements.x, c.elements.y));
}

// Approximations, which take fewer instructions than Apple's precise functions.
namespace precise {
inline float exp(float x) { return native_exp(x); }
inline float log(float x) { return native_log(x); }
inline float tanh(float x) { return 1.0f - 2.0f * native_recip(native_exp(2.0f * x) + 1.0f); }
inline float rsqrt(float x) { return native_rsqrt(x); }
}  // namespace precise
}  // namespace metal
