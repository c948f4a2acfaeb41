// GGUF's K-quants. A byte of codes holds weights that are 32 or 64 columns apart, and a block uses all the bits of the
// bytes that it loads. It has 16 weights under each of two scales in Q4_K and Q5_K, and otherwise 8 under each of four.
#define UNIT INTEGER_UNIT
#define HAS_OFFSETS 1

#if defined(IS_Q4_K) || defined(IS_Q5_K)
#define SCALES 2
typedef BlockOf<half, RUNS, SCALES> Block;

inline uint run_column(uint index, uint run) { return index / 2 * 64 + index % 2 * 16 + run / 2 * 32 + run % 2 * 8; }

inline void decode(thread Block& block, thread const Packed& m, const BOOK_SPACE uint4* book, uint row, uint index) {
  const device uchar* b = struct_at(m, row, index);
  const uint part = index % 8, pair = part / 2;
  UNROLL for (uint i = 0; i < 32; i += 4) {
#if defined(IS_Q4_K)
    mask_bytes(block.codes + i, word_at(b + 16 + 16 * part + i % 16), 15u << code_shift(i));
#else
    const uint low = word_at(b + 48 + 16 * part + i % 16) >> (i / 16 * 4) & 0x0f0f0f0fu;
    const uint high = word_at(b + 16 + part % 2 * 16 + i % 16) >> (2 * pair) << (4 - i / 16) & 0x10101010u;
    mask_bytes(block.codes + i, low | high, 0xffu);
#endif
  }

  // The first four scales and minima have a byte each, and lend their top two bits to the last four.
  const device uchar* fields = b + 4 + pair % 2 * 2;
  const uint first = short_at(fields) | short_at(fields + 4) << 16, nibbles = short_at(fields + 8);
  const uint last = (nibbles & 0x0f0fu) | (nibbles << 12 & 0x0f0f0000u) | (first >> 2 & 0x30303030u);
  half factors[4];
  mask_bytes(factors, pair < 2 ? first : last, 63u);
  UNROLL for (uint s = 0; s < 2; s++) {
    block.scales[s] = half_at(b) * INTEGER_UNIT * float(factors[s]);
    block.offsets[s] = half_at(b + 2) * -INTEGER_UNIT * float(factors[2 + s]);
  }
}

#else
#define SCALES 4
typedef BlockOf<half, RUNS, SCALES> Block;

inline uint run_column(uint index, uint run) { return index / 4 * 128 + index % 4 * 8 + 32 * run; }

inline void decode(thread Block& block, thread const Packed& m, const BOOK_SPACE uint4* book, uint row, uint index) {
  const device uchar* b = struct_at(m, row, index);
  const uint part = index % 8, side = part / 4, byte = part % 4 * 8;

  // Run r has scale 8 side + 2 r + odd. So in a word of scales, shifted by `odd` bytes, each half begins with one.
  const uint odd = byte / 16;
#if defined(IS_Q2_K)
  UNROLL for (uint i = 0; i < 32; i += 4)
    mask_bytes(block.codes + i, word_at(b + 16 + 8 * part + i % 8), 3u << code_shift(i));
  UNROLL for (uint run = 0; run < 4; run++) {
    const uint fields = word_at(b + 8 * side + run / 2 * 4) >> (8 * odd);
    block.scales[run] = half_at(b + 80) * INTEGER_UNIT * float(as_type<half2>(fields & 0x000f000fu)[run % 2]);
    block.offsets[run] = half_at(b + 82) * (-INTEGER_UNIT / 16) * float(as_type<half2>(fields & 0x00f000f0u)[run % 2]);
  }
#elif defined(IS_Q3_K)
  // Run r's two low bits lie 2 r bits up in their byte, and its high bit is moved to just above them.
  UNROLL for (uint i = 0; i < 32; i += 4) {
    const uint run = i / 8, low = word_at(b + 32 + 8 * part + i % 8), high = word_at(b + byte + i % 8) >> (4 * side);
    UNROLL for (uint j = 0; j < 2; j++) {
      const uint low_bits = low >> 8 * j & (0x00030003u << 2 * run);
      const uint bits = low_bits | (high >> 8 * j << (run + 2) & (0x00040004u << 2 * run));
      block.codes[i + j] = as_type<half2>(bits).x;
      block.codes[i + j + 2] = as_type<half2>(bits).y;
    }
  }
  UNROLL for (uint run = 0; run < 4; run++) {
    const uint low = word_at(b + 96 + run / 2 * 4) >> (8 * odd + 4 * side) & 0x000f000fu;
    const uint high = word_at(b + 104) >> (8 * odd + 4 * side) << (4 - run / 2 * 2) & 0x00300030u;
    block.scales[run] = half_at(b + 108) * fma(float(as_type<half2>(low | high)[run % 2]), INTEGER_UNIT, -32.0f);
    block.offsets[run] = -4.0f * block.scales[run];
  }
#else
  UNROLL for (uint i = 0; i < 32; i += 4) {
    const uint run = i / 8, high = word_at(b + 128 + 8 * part + i % 8);
    const uint low = word_at(b + 64 * side + byte + run % 2 * 32 + i % 8) >> (run / 2 * 4) & 0x0f0f0f0fu;
    mask_bytes(block.codes + i, low | ((run < 3 ? high << (4 - 2 * run) : high >> 2) & 0x30303030u), 0xffu);
  }
  UNROLL for (uint run = 0; run < 4; run++) {
    const uint fields = (word_at(b + 192 + 8 * side + run / 2 * 4) >> (8 * odd) & 0x00ff00ffu) ^ 0x00800080u;
    block.scales[run] = half_at(b + 208) * fma(float(as_type<half2>(fields)[run % 2]), INTEGER_UNIT, -128.0f);
    block.offsets[run] = -32.0f * block.scales[run];
  }
#endif
}
#endif
