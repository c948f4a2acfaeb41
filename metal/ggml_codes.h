// GGUF's encodings of plain codes, as quants/ggml.py defines them. Blocks have no alignment, so they are read by byte.
// Each decoder gives weights i to i + 7 of the block at b, as codes with one scale and one minimum.

struct Octet {
  float codes[8];
  float scale, least;
};

inline uint short_at(const device uchar* p) { return uint(p[0]) | uint(p[1]) << 8; }
inline float half_at(const device uchar* p) { return float(as_type<half>(ushort(short_at(p)))); }
inline uint bits_at(const device uchar* p, uint shift, uint count) { return uint(p[0]) >> shift & ((1u << count) - 1); }
inline uint two_bits(const device uchar* p, uint i) { return bits_at(p + i / 128 * 32 + i % 32, i / 32 % 4 * 2, 2); }
inline float signed_at(const device uchar* p) { return float(uint(p[0]) ^ 128) - 128.0f; }

#if BOOK_SIZE == 0
inline float code_at(const device uchar* b, uint i) {
#if defined(IS_Q8_0)
  return signed_at(b + 2 + i);
#elif defined(IS_Q4_0)
  return float(bits_at(b + 2 + i % 16, i / 16 * 4, 4)) - 8.0f;
#elif defined(IS_MXFP4)
  return e2m1(bits_at(b + 1 + i % 16, i / 16 * 4, 4));
#elif defined(IS_Q2_K)
  return float(two_bits(b + 16, i));
#elif defined(IS_Q3_K)
  return float(two_bits(b + 32, i) | bits_at(b + i % 32, i / 32, 1) << 2) - 4.0f;
#elif defined(IS_Q4_K)
  return float(bits_at(b + 16 + i / 64 * 32 + i % 32, i / 32 % 2 * 4, 4));
#elif defined(IS_Q5_K)
  return float(bits_at(b + 48 + i / 64 * 32 + i % 32, i / 32 % 2 * 4, 4) | bits_at(b + 16 + i % 32, i / 32, 1) << 4);
#elif defined(IS_Q6_K)
  return float(bits_at(b + i / 128 * 64 + i % 64, i / 64 % 2 * 4, 4) | two_bits(b + 128, i) << 4) - 32.0f;
#endif
}

// Of Q4_K and Q5_K: scales from byte 4, and minima from byte 8.
inline float six_bits(const device uchar* b, uint at, uint s) {
  return float(s < 4 ? bits_at(b + at + s, 0, 6) : bits_at(b + 8 + s, at - 4, 4) | bits_at(b + at + s - 4, 6, 2) << 4);
}

inline void octet_at(thread Octet& o, const device uchar* b, uint i, const threadgroup uchar* grid) {
  const uint s = i / 16;
  for (uint j = 0; j < 8; j++) o.codes[j] = code_at(b, i + j);
  o.least = 0.0f;
#if defined(IS_MXFP4)
  o.scale = as_type<float>(uint(b[0]) << 23);
#elif defined(IS_Q2_K)
  o.scale = half_at(b + 80) * float(bits_at(b + s, 0, 4)), o.least = half_at(b + 82) * float(bits_at(b + s, 4, 4));
#elif defined(IS_Q3_K)
  const uint scale = bits_at(b + 96 + s % 8, s / 8 * 4, 4) | bits_at(b + 104 + s % 4, s / 4 * 2, 2) << 4;
  o.scale = half_at(b + 108) * (float(scale) - 32.0f);
#elif defined(IS_Q4_K) || defined(IS_Q5_K)
  o.scale = half_at(b) * six_bits(b, 4, s / 2), o.least = half_at(b + 2) * six_bits(b, 8, s / 2);
#elif defined(IS_Q6_K)
  o.scale = half_at(b + 208) * signed_at(b + 192 + s);
#else
  o.scale = half_at(b);
#endif
}
#endif
