// Residual VQ with STAGES indices of BITS bits: VQ3R, VQ2R and VQ4P.
// 64 rows are interleaved at each position, so 16 threads of four rows read one position's bytes in order.
#define ROW_THREADS 16
#define BOOK_SIZE (STAGES * (2 << BITS))
#define WIDTH (STAGES * BITS / 8)  // bytes for one row at one position, and so words for four rows

inline uint byte_at(thread const uint* words, uint i) { return (words[i / 4] >> (8 * (i % 4))) & 255u; }

inline void load_indices(thread const Packed& m, uint row, uint v, thread uint* words) {
  const device uint* first = (const device uint*)m.codes + (((row / 64) * (COLS / 8) + v) * 16 + row % 64 / 4) * WIDTH;
  for (uint i = 0; i < WIDTH; i++) words[i] = first[i];
}

// The entry, counted through all stages, that a stage gives to row r of the four.
inline uint entry_of(thread const uint* words, uint r, uint stage) {
#if BITS == 8
  return stage * 256 + byte_at(words, r * WIDTH + stage);
#else
  uint packed = byte_at(words, 3 * r) | byte_at(words, 3 * r + 1) << 8 | byte_at(words, 3 * r + 2) << 16;
  return stage * 64 + ((packed >> (6 * stage)) & 63u);
#endif
}

inline void decode(thread const Packed& m, const threadgroup half4* book, uint row, uint v, thread float4* w) {
  uint words[WIDTH];
  load_indices(m, row, v, words);
  for (uint r = 0; r < 4; r++) {
    w[2 * r] = w[2 * r + 1] = float4(0.0f);
    for (uint stage = 0; stage < STAGES; stage++) {
      uint entry = entry_of(words, r, stage);
      w[2 * r] += float4(book[2 * entry]);
      w[2 * r + 1] += float4(book[2 * entry + 1]);
    }
  }
}

inline float row_scale(thread const Packed& m, uint row) { return number_at(KIND_F16, m.scales, row); }
