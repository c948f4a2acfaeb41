// The primitives on vectors of 32 bytes, which AVX2 and AVX-512 share.
#define HAS_AVX2

INLINE float half_at(const u8 *p) { return _cvtsh_ss(p[0] | p[1] << 8); }
INLINE bytes32 repeat_16_bytes(const u8 *p) {
  return (bytes32)_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)p));
}

INLINE bytes32 shuffled(bytes16 table, bytes32 indices) {
  return (bytes32)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)table), (__m256i)indices);
}
