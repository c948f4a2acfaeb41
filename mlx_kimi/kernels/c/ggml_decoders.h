// A decoder for each of GGUF's block encodings, which quants/ggml.py defines. All are expressed in the same way:
//
//   weight = d · scale · code - dmin · min
//
// The codes are unsigned, and every 16 weights have a scale and a min.

// Each encoding's name, its number in GGUF, the weights in a block, and the bytes in a block.
#define EACH_GGML(X)                                                                                         \
  X(Q4_0, 2, 32, 18) X(Q8_0, 8, 32, 34) X(Q2_K, 10, 256, 84) X(Q3_K, 11, 256, 110) X(Q4_K, 12, 256, 144)     \
  X(Q5_K, 13, 256, 176) X(Q6_K, 14, 256, 210) X(IQ2_XXS, 16, 256, 66) X(IQ2_XS, 17, 256, 74)                 \
  X(IQ3_XXS, 18, 256, 98) X(IQ1_S, 19, 256, 50) X(IQ1_M, 29, 256, 56) X(GGML_MXFP4, 39, 32, 17)                \
  X(Q4_1, 3, 32, 20) X(Q5_0, 6, 32, 22) X(Q5_1, 7, 32, 24) X(IQ4_NL, 20, 32, 18) X(IQ3_S, 21, 256, 110)      \
  X(IQ2_S, 22, 256, 82) X(IQ4_XS, 23, 256, 136) X(TQ1_0, 34, 256, 54) X(TQ2_0, 35, 256, 66)
#define NUMBERED(name, id, ...) name = id,
enum Ggml { EACH_GGML(NUMBERED) };

typedef uint16_t shorts16 __attribute__((vector_size(32)));
typedef uint64_t longs4 __attribute__((vector_size(32)));
typedef uint64_t longs2 __attribute__((vector_size(16)));

// The factors that turn one block's codes into weights.
typedef struct {
  bytes16 scale, min;  // These bytes are signed.
  float d, dmin;
} BlockScales;

// MatrixLayout.table holds a mask for each of SIGN_ROWS combinations of signs, followed by the encoding's grid.
enum { SIGN_ROWS = 128, GRID_ZERO = 64 };

INLINE uint64_t word_at(const u8 *p, int size) {
  uint64_t word = 0;
  memcpy(&word, p, size);
  return word;
}

// Returns the `count` bits that start at bit `shift` of each of 32 bytes.
INLINE bytes32 fields(const u8 *p, int shift, int count) {
  return (bytes32)((shorts16)(*(const bytes32 *)p) >> shift) & (u8)((1 << count) - 1);
}

// Returns the low nibbles of 16 bytes, followed by their high nibbles.
INLINE bytes32 nibbles_of(const u8 *p) { return (bytes32)((longs4)repeat_16_bytes(p) >> (longs4){0, 0, 4, 4}) & 15; }

// Returns eight bytes with each one repeated.
INLINE bytes16 doubled(uint64_t eight) {
  bytes16 v = (bytes16)(longs2){eight, 0};
  return (bytes16){v[0], v[0], v[1], v[1], v[2], v[2], v[3], v[3], v[4], v[4], v[5], v[5], v[6], v[6], v[7], v[7]};
}

// Returns the factors for an encoding in which weight = d · scale · (code - zero).
INLINE BlockScales centered(float d, bytes16 scale, float zero) { return (BlockScales){scale, scale, d, d * zero}; }

#define EACH_SCALE(value)                                \
  ({                                                     \
    bytes16 all;                                         \
    UNROLL for (int s = 0; s < 16; s++) all[s] = (value); \
    all;                                                 \
  })

INLINE BlockScales scales_of(enum Ggml type, const u8 *b) {
  const bytes16 ones = (bytes16){0} + 1;
  switch (type) {
    case Q4_0: return centered(half_at(b), ones, 8);
    case Q5_0: return centered(half_at(b), ones, 16);
    case Q4_1:
    case Q5_1: return (BlockScales){ones, ones, half_at(b), -half_at(b + 2)};
    case Q8_0:
    case IQ4_NL: return centered(half_at(b), ones, 128);
    case IQ4_XS:
      return centered(half_at(b), EACH_SCALE((b[4 + s / 4] >> s / 2 % 2 * 4 & 15) |
                                             (b[2 + s / 8] >> s / 2 % 4 * 2 & 3) << 4) - 32, 128);
    case TQ1_0: return centered(half_at(b + 52), ones, 1);
    case TQ2_0: return centered(half_at(b + 64), ones, 1);
    case IQ2_S: return centered(half_at(b) / 8, EACH_SCALE(b[74 + s / 2] >> s % 2 * 4 & 15) * 2 + 1, GRID_ZERO);
    case IQ3_S: return centered(half_at(b), EACH_SCALE(b[106 + s / 4] >> s / 2 % 2 * 4 & 15) * 2 + 1, GRID_ZERO);
    case GGML_MXFP4: return centered(from_bits((uint32_t)b[0] << 23) / 2, ones, 12);
    case Q2_K:
      return (BlockScales){*(const bytes16 *)b & 15, *(const bytes16 *)b >> 4, half_at(b + 80), half_at(b + 82)};
    case Q3_K:
      return centered(half_at(b + 108),
                      EACH_SCALE((b[96 + s % 8] >> s / 8 * 4 & 15) | (b[104 + s % 4] >> s / 4 * 2 & 3) << 4) - 32, 4);
    case Q4_K:
    case Q5_K: {
      // `both` holds the first four scales and mins, and `last` holds the low bits of the other four.
      uint64_t both = word_at(b + 4, 8), last = word_at(b + 12, 4);
      uint64_t first = both & 0x3f3f3f3f3f3f3f3f;
      uint64_t second = ((last | last >> 4 << 32) & 0x0f0f0f0f0f0f0f0f) | (both >> 2 & 0x3030303030303030);
      return (BlockScales){doubled((uint32_t)first | second << 32), doubled(first >> 32 | second >> 32 << 32),
                           half_at(b), half_at(b + 2)};
    }
    case Q6_K: return centered(half_at(b + 208), *(const bytes16 *)(b + 192), 32);
    case IQ2_XXS: {
      uint64_t tops = 0;
      UNROLL for (int s = 0; s < 8; s++) tops |= (uint64_t)b[9 + 8 * s] << 8 * s;
      return centered(half_at(b) / 8, doubled(tops >> 3 & 0x1e1e1e1e1e1e1e1e) + 1, GRID_ZERO);
    }
    case IQ2_XS: return centered(half_at(b) / 8, EACH_SCALE(b[66 + s / 2] >> s % 2 * 4 & 15) * 2 + 1, GRID_ZERO);
    case IQ3_XXS: return centered(half_at(b) / 4, EACH_SCALE(b[69 + s / 2 * 4] >> 4) * 2 + 1, GRID_ZERO);
    case IQ1_S: return centered(half_at(b) / 8, EACH_SCALE(b[35 + s / 2 * 2] >> 4 & 7) * 2 + 1, 9);
    default: {  // IQ1_M
      const u8 d[2] = {b[49] >> 4 | (b[51] & 240), b[53] >> 4 | (b[55] & 240)};
      return centered(half_at(d) / 8, EACH_SCALE(word_at(b + 48 + s / 4 * 2, 2) >> s % 4 * 3 & 7) * 2 + 1, 9);
    }
  }
}

// Builds a vector from four 64-bit values, one for each octet `o` (eight consecutive weights) of 32 weights.
#define EACH_OCTET(value) \
  ((bytes32)(longs4){({ const int o = 0; value; }), ({ const int o = 1; value; }), \
                     ({ const int o = 2; value; }), ({ const int o = 3; value; })})

INLINE bytes32 with_signs(bytes32 magnitudes, bytes32 negative) {
  return (magnitudes ^ negative) - negative + GRID_ZERO;
}

// Returns a byte for each of the 32 bits at `p`: 255 where it is set, and 0 elsewhere.
INLINE bytes32 masks_of(const u8 *p) {
  return (bytes32)(EACH_OCTET(p[o] * 0x0101010101010101ul & 0x8040201008040201ul) != 0);
}

// Returns the values of 32 of IQ4's codes, plus 128.
INLINE bytes32 iq4_codes(const u8 *p) {
  return shuffled((bytes16){1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241}, nibbles_of(p));
}

// Returns the codes of weights 32 s to 32 s + 31 of a TQ1_0 block, which are digits in base 3.
INLINE bytes32 ternary_digits(const u8 *b, int s) {
  static const u8 powers[] = {1, 3, 9, 27, 81};
  bytes32 codes;
  for (int j = 0, i = 32 * s; j < 32; j++, i++) {
    u8 rest = i < 160   ? b[j] * powers[s]
              : i < 240 ? b[32 + i % 16] * powers[(i - 160) / 16]
                        : b[48 + i % 4] * powers[(i - 240) / 4];
    codes[j] = rest * 3 >> 8;
  }
  return codes;
}

// Returns the codes of weights 32 s to 32 s + 31 of the block at `b`.
INLINE bytes32 codes_of(enum Ggml type, const u8 *b, int s, const uint64_t *table) {
  const uint64_t *grid = table + SIGN_ROWS, up = 0x0202020202020202;
  switch (type) {
    case Q4_0: return nibbles_of(b + 2);
    case Q4_1: return nibbles_of(b + 4);
    case Q5_0: return nibbles_of(b + 6) | (masks_of(b + 2) & 16);
    case Q5_1: return nibbles_of(b + 8) | (masks_of(b + 4) & 16);
    case Q8_0: return *(const bytes32 *)(b + 2) ^ 128;
    case IQ4_NL: return iq4_codes(b + 2);
    case IQ4_XS: return iq4_codes(b + 8 + 16 * s);
    case TQ1_0: return ternary_digits(b, s);
    case TQ2_0: return fields(b + s / 4 * 32, s % 4 * 2, 2);
    case IQ2_S:
      return with_signs(EACH_OCTET(grid[b[2 + 4 * s + o] | (b[66 + s] >> 2 * o & 3) << 8]), masks_of(b + 34 + 4 * s));
    case IQ3_S: {
#define FOUR(k) word_at((const u8 *)grid + 4 * (b[2 + 8 * s + (k)] | (b[66 + s] >> (k) & 1) << 8), 4)
      return with_signs(EACH_OCTET(FOUR(2 * o) | FOUR(2 * o + 1) << 32), masks_of(b + 74 + 4 * s));
    }
    case GGML_MXFP4:
      return shuffled((bytes16){12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0}, nibbles_of(b + 1));
    case Q2_K: return fields(b + 16 + s / 4 * 32, s % 4 * 2, 2);
    case Q3_K: return fields(b + 32 + s / 4 * 32, s % 4 * 2, 2) | fields(b, s, 1) << 2;
    case Q4_K: return fields(b + 16 + s / 2 * 32, s % 2 * 4, 4);
    case Q5_K: return fields(b + 48 + s / 2 * 32, s % 2 * 4, 4) | fields(b + 16, s, 1) << 4;
    case Q6_K:
      return fields(b + s / 4 * 64 + s % 2 * 32, s / 2 % 2 * 4, 4) | fields(b + 128 + s / 4 * 32, s % 4 * 2, 2) << 4;
    case IQ2_XXS:
      return with_signs(EACH_OCTET(grid[b[2 + 8 * s + o]]),
                        EACH_OCTET(table[word_at(b + 6 + 8 * s, 4) >> 7 * o & 127]));
    case IQ2_XS:
      return with_signs(EACH_OCTET(grid[word_at(b + 2 + 8 * s + 2 * o, 2) & 511]),
                        EACH_OCTET(table[b[3 + 8 * s + 2 * o] >> 1]));
    case IQ3_XXS: {
      const u8 *fours = (const u8 *)grid, *entries = b + 2 + 8 * s;
      return with_signs(EACH_OCTET(word_at(fours + 4 * entries[2 * o], 4) |
                                   word_at(fours + 4 * entries[2 * o + 1], 4) << 32),
                        EACH_OCTET(table[word_at(b + 66 + 4 * s, 4) >> 7 * o & 127]));
    }
    case IQ1_S: {
      uint64_t high = word_at(b + 34 + 2 * s, 2);
      return EACH_OCTET(grid[b[2 + 4 * s + o] | (high >> 3 * o & 7) << 8] + (high >> 15 ? 0 : up));
    }
    default: {  // IQ1_M
      uint64_t high = word_at(b + 32 + 2 * s, 2);
      return EACH_OCTET(grid[b[4 * s + o] | (high >> 4 * o & 7) << 8] + (high >> 4 * o & 8 ? 0 : up));
    }
  }
}
