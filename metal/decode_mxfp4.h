// MXFP4: 4-bit floats, low nibble first, with one power of two for a block of 32.
#define RUNS 4
#define SCALES 1
#define UNIT E2M1_UNIT
#define HAS_OFFSETS 0
typedef BlockOf<half, RUNS, SCALES> Block;

inline uint run_column(uint index, uint run) { return 32 * index + 8 * run; }
inline uint code_shift(uint i) { return 0; }

inline void decode(thread Block& block, thread const Packed& m, const BOOK_SPACE uint4* book, uint row, uint index) {
  const uint number = row * (m.cols / 32) + index;
  const device uint* words = (const device uint*)m.codes + ulong(number) * 4;
  UNROLL for (uint i = 0; i < 4; i++) e2m1_bytes(block.codes + 8 * i, block.codes + 8 * i + 1, 2, words[i]);
  block.scales[0] = power_of_two(m.scales[number]);
}

inline float row_scale(thread const Packed& m, uint row) { return 1.0f; }
