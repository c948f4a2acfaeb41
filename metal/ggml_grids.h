// GGUF's IQ encodings, whose codes are rows of a grid. The grid is the kernel's codebook, a byte a value.
#if BOOK_SIZE != 0

// Two runs of four magnitudes. Seven bits stand for eight signs, of which an even number are negative.
inline void with_signs(thread Octet& o, const threadgroup uchar* low, const threadgroup uchar* high, uint seven, float scale) {
  uint parity = seven ^ seven >> 4;
  parity ^= parity >> 2;
  const uint signs = seven | (parity ^ parity >> 1) << 7;
  for (uint j = 0; j < 8; j++) o.codes[j] = float(j < 4 ? low[j] : high[j - 4]) * (signs >> j & 1 ? -1.0f : 1.0f);
  o.scale = scale, o.least = 0.0f;
}

// The grid holds -1, 0 and 1 as 0, 8 and 16. All eight lie an eighth above those, or below.
inline void ternary(thread Octet& o, const threadgroup uchar* row, uint below, float d, uint scale) {
  for (uint j = 0; j < 8; j++) o.codes[j] = float(row[j]) - (below ? 9.0f : 7.0f);
  o.scale = d * float(2 * (scale & 7) + 1) / 8.0f, o.least = 0.0f;
}

inline void octet_at(thread Octet& o, const device uchar* b, uint i, const threadgroup uchar* grid) {
  const uint n = i / 8, s = i / 32;
#if defined(IS_IQ2_XXS)
  const uint word = short_at(b + 6 + 8 * s) | short_at(b + 8 + 8 * s) << 16;
  const threadgroup uchar* row = grid + 8 * b[2 + 8 * s + n % 4];
  with_signs(o, row, row + 4, word >> 7 * (n % 4) & 127, half_at(b) * float(2 * (word >> 28) + 1) / 8.0f);
#elif defined(IS_IQ2_XS)
  const uint word = short_at(b + 2 + 2 * n), scale = bits_at(b + 66 + s, i / 16 % 2 * 4, 4);
  const threadgroup uchar* row = grid + 8 * (word & 511);
  with_signs(o, row, row + 4, word >> 9, half_at(b) * float(2 * scale + 1) / 8.0f);
#elif defined(IS_IQ3_XXS)
  const uint word = short_at(b + 66 + 4 * s) | short_at(b + 68 + 4 * s) << 16;
  const float scale = half_at(b) * float(2 * (word >> 28) + 1) / 4.0f;
  with_signs(o, grid + 4 * b[2 + 2 * n], grid + 4 * b[3 + 2 * n], word >> 7 * (n % 4) & 127, scale);
#elif defined(IS_IQ1_S)
  const uint word = short_at(b + 34 + 2 * s);
  ternary(o, grid + 8 * (b[2 + n] | (word >> 3 * (n % 4) & 7) << 8), word >> 15, half_at(b), word >> 12);
#elif defined(IS_IQ1_M)
  uint d = 0;
  for (uint j = 0; j < 4; j++) d |= bits_at(b + 49 + 2 * j, 4, 4) << 4 * j;
  const uint high = bits_at(b + 32 + n / 2, n % 2 * 4, 4), scale = short_at(b + 48 + i / 64 * 2) >> i / 16 % 4 * 3;
  ternary(o, grid + 8 * (b[n] | (high & 7) << 8), high >> 3, float(as_type<half>(ushort(d))), scale);
#endif
}
#endif
