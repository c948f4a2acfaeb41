// GGUF's IQ4_NL and IQ4_XS, whose 4-bit codes stand for 16 unevenly spaced values. A byte holds weights j and j + 16,
// and the kernel's codebook has both values for each byte, which halves the look-ups.
#define SCALES 1
#define UNIT 1.0f
#define HAS_OFFSETS 0
typedef BlockOf<half, RUNS, SCALES> Block;

inline uint run_column(uint index, uint run) { return 32 * index + 8 * run; }

inline void decode(thread Block& block, thread const Packed& m, const BOOK_SPACE uint4* book, uint row, uint index) {
  const device uchar* b = struct_at(m, row, index);
#if defined(IS_IQ4_NL)
  const device uchar* codes = b + 2;
  block.scales[0] = half_at(b);
#else
  const uint part = index % 8;
  const device uchar* codes = b + 8 + 16 * part;
  const uint factor = (word_at(b + 4) >> 4 * part & 15u) | (short_at(b + 2) << 4 >> 2 * part & 48u);
  block.scales[0] = half_at(b) * (small_integer(factor) - 32.0f);
#endif
  UNROLL for (uint j = 0; j < 16; j++) {
    const BOOK_SPACE half* pair = (const BOOK_SPACE half*)book + 2 * codes[j];
    block.codes[j] = pair[0];
    block.codes[j + 16] = pair[1];
  }
}
