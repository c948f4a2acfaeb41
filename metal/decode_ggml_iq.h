// GGUF's IQ encodings, whose codes are rows of a grid. The grid is the kernel's codebook, with a byte for each value.
#define UNIT INTEGER_UNIT

#if defined(IS_IQ1_M)
#define SCALES 4
#elif defined(IS_IQ2_XS) || defined(IS_IQ2_S)
#define SCALES 2
#else
#define SCALES 1
#endif
typedef BlockOf<half, RUNS, SCALES> Block;

inline uint run_column(uint index, uint run) { return 32 * index + 8 * run; }
inline uint2 grid_entry(const BOOK_SPACE uint4* book, uint entry) { return ((const BOOK_SPACE uint2*)book)[entry]; }

#if defined(IS_IQ1_S) || defined(IS_IQ1_M)
#define HAS_OFFSETS 1

// The grid holds -1, 0 and 1 as 0, 8 and 16. A run's values all lie an eighth above those, or all below.
inline void ternary_run(thread half* codes, uint2 entry) {
  mask_bytes(codes, entry.x, 0xffu);
  mask_bytes(codes + 4, entry.y, 0xffu);
}

inline void decode(thread Block& block, thread const Packed& m, const BOOK_SPACE uint4* book, uint row, uint index) {
  const device uchar* b = struct_at(m, row, index);
  const uint part = index % 8;
#if defined(IS_IQ1_S)
  const uint fields = short_at(b + 34 + 2 * part);
  const device uchar* entries = b + 2 + 4 * part;
  UNROLL for (uint run = 0; run < 4; run++)
    ternary_run(block.codes + 8 * run, grid_entry(book, entries[run] | (fields << 8 >> 3 * run & 0x700u)));
  block.scales[0] = half_at(b) * 0.125f * small_integer((fields >> 11 & 14u) | 1u);
  block.offsets[0] = block.scales[0] * (fields & 0x8000u ? -9.0f : -7.0f);
#else
  // The struct's float16 scale is spread over the top nibbles of four 16-bit fields.
  const uint low = word_at(b + 48) & 0xf000f000u, high = word_at(b + 52) & 0xf000f000u, both = low >> 8 | high;
  const float scale = float(as_type<half>(ushort((both >> 4 & 0x0f0fu) | both >> 16))) * 0.125f;
  const uint fields = short_at(b + 32 + 2 * part), factors = short_at(b + 48 + part / 2 * 2) >> (part % 2 * 6);
  const device uchar* entries = b + 4 * part;
  UNROLL for (uint run = 0; run < 4; run++) {
    ternary_run(block.codes + 8 * run, grid_entry(book, entries[run] | (fields << 8 >> 4 * run & 0x700u)));
    block.scales[run] = scale * small_integer((factors << 1 >> run / 2 * 3 & 14u) | 1u);
    block.offsets[run] = block.scales[run] * (fields & (8u << 4 * run) ? -9.0f : -7.0f);
  }
#endif
}

#else
#define HAS_OFFSETS 0

// Returns eight signs, given the first seven and that an even number are negative.
inline uint with_parity(uint seven) { return seven + (popcount(seven) << 7); }

// Decodes eight magnitudes, with a sign from each of the low bits of `eight`.
inline void signed_run(thread half* codes, uint first_four, uint last_four, uint eight) {
  const uint signs = (eight & 0xffu) * 0x4001u;  // the signs of weights j and j + 2 are now 16 bits apart
  UNROLL for (uint j = 0; j < 8; j += j % 2 ? 3 : 1) {
    const uint magnitudes = (j < 4 ? first_four : last_four) >> j % 2 * 8 & 0x00ff00ffu;
    const half2 pair = as_type<half2>(magnitudes | (signs << (15 - j) & 0x80008000u));
    codes[j] = pair.x;
    codes[j + 2] = pair.y;
  }
}

inline void decode(thread Block& block, thread const Packed& m, const BOOK_SPACE uint4* book, uint row, uint index) {
  const device uchar* b = struct_at(m, row, index);
  const uint part = index % 8;
  const device uchar* entries = b + 2 + 8 * part;
#if defined(IS_IQ2_XXS)
  const uint fields = word_at(entries + 4);
  UNROLL for (uint run = 0; run < 4; run++) {
    const uint2 entry = grid_entry(book, entries[run]);
    signed_run(block.codes + 8 * run, entry.x, entry.y, with_parity(fields >> 7 * run & 127u));
  }
  block.scales[0] = half_at(b) * 0.125f * small_integer(fields >> 27 | 1u);
#elif defined(IS_IQ2_XS) || defined(IS_IQ2_S)
  UNROLL for (uint run = 0; run < 4; run++) {
#if defined(IS_IQ2_XS)
    const uint fields = short_at(entries + 2 * run), number = fields & 511u, signs = with_parity(fields >> 9);
#else
    const uint number = b[2 + 4 * part + run] | (uint(b[66 + part]) << (8 - 2 * run) & 0x300u);
    const uint signs = b[34 + 4 * part + run];
#endif
    const uint2 entry = grid_entry(book, number);
    signed_run(block.codes + 8 * run, entry.x, entry.y, signs);
  }
  const uint factors = b[STRUCT_BYTES - 8 + part];
  block.scales[0] = half_at(b) * 0.125f * small_integer((factors << 1 & 30u) | 1u);
  block.scales[1] = half_at(b) * 0.125f * small_integer(factors >> 3 | 1u);
#elif defined(IS_IQ3_S)
  const BOOK_SPACE uint* fours = (const BOOK_SPACE uint*)book;
  const uint ninth_bits = b[66 + part], factors = word_at(b + 106);
  UNROLL for (uint k = 0; k < 8; k += 2)
    signed_run(block.codes + 4 * k, fours[entries[k] | (ninth_bits << (8 - k) & 256u)],
               fours[entries[k + 1] | (ninth_bits << (7 - k) & 256u)], b[74 + 4 * part + k / 2]);
  block.scales[0] = half_at(b) * small_integer((factors >> 4 * part & 15u) * 2 + 1);
#else
  const BOOK_SPACE uint* fours = (const BOOK_SPACE uint*)book;
  const uint fields = word_at(b + 66 + 4 * part);
  UNROLL for (uint run = 0; run < 4; run++)
    signed_run(block.codes + 8 * run, fours[entries[2 * run]], fours[entries[2 * run + 1]],
               with_parity(fields >> 7 * run & 127u));
  block.scales[0] = half_at(b) * 0.25f * small_integer(fields >> 27 | 1u);
#endif
}
#endif
