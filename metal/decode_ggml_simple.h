// GGUF's Q8_0, Q4_0, Q4_1, Q5_0, Q5_1 and MXFP4: 32 codes under one scale. A byte of nibbles holds weights j and j + 16.
#define SCALES 1
typedef BlockOf<half, RUNS, SCALES> Block;

#if defined(IS_MXFP4)
#define UNIT E2M1_UNIT
#define HAS_OFFSETS 0
#else
#define UNIT INTEGER_UNIT
#define HAS_OFFSETS 1
#endif

inline uint run_column(uint index, uint run) { return 32 * index + 8 * run; }

inline void decode(thread Block& block, thread const Packed& m, const BOOK_SPACE uint4* book, uint row, uint index) {
  const device uchar* b = struct_at(m, row, index);
#if defined(IS_Q8_0)
  UNROLL for (uint i = 0; i < 32; i += 4) mask_bytes(block.codes + i, word_at(b + 2 + i) ^ 0x80808080u, 0xffu);
  block.scales[0] = half_at(b);
  block.offsets[0] = -128.0f * half_at(b);
#elif defined(IS_Q4_0) || defined(IS_Q4_1)
  UNROLL for (uint i = 0; i < 32; i += 4)
    mask_bytes(block.codes + i, word_at(b + STRUCT_BYTES - 16 + i % 16), 15u << code_shift(i));
  block.scales[0] = half_at(b);
  block.offsets[0] = STRUCT_BYTES == 20 ? half_at(b + 2) : -8.0f * half_at(b);
#elif defined(IS_Q5_0) || defined(IS_Q5_1)
  // The fifth bits are a word before the nibbles. One product moves four of them into four bytes.
  const uint fifth_bits = word_at(b + STRUCT_BYTES - 20);
  UNROLL for (uint i = 0; i < 32; i += 4) {
    const uint low = word_at(b + STRUCT_BYTES - 16 + i % 16) >> (i / 16 * 4) & 0x0f0f0f0fu;
    mask_bytes(block.codes + i, low | ((fifth_bits >> i & 15u) * 0x02040810u & 0x10101010u), 0xffu);
  }
  block.scales[0] = half_at(b);
  block.offsets[0] = STRUCT_BYTES == 24 ? half_at(b + 2) : -16.0f * half_at(b);
#else
  UNROLL for (uint i = 0; i < 16; i += 4) e2m1_bytes(block.codes + i, block.codes + 16 + i, 1, word_at(b + 1 + i));
  block.scales[0] = power_of_two(b[0]);
#endif
}
