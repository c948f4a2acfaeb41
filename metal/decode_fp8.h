// MLX's MXFP8 (8-bit floats under a power of two for every 32) and NVFP4 (4-bit floats under an 8-bit float for every
// 16). An 8-bit float's sign, exponent and mantissa, placed in a half, give its value over 256.
#define RUNS 4
#define HAS_OFFSETS 0
#if defined(IS_MXFP8)
#define SCALES 1
#define UNIT 256.0f
#else
#define SCALES 2
#define UNIT E2M1_UNIT
#endif
typedef BlockOf<half, RUNS, SCALES> Block;

inline uint run_column(uint index, uint run) { return 32 * index + 8 * run; }
inline uint code_shift(uint i) { return 0; }

// Decodes the 8-bit floats in the second and the fourth byte of a word.
inline half2 e4m3_pair(uint word) { return as_type<half2>((word & 0x80008000u) | (word >> 1 & 0x3f803f80u)); }

inline void decode(thread Block& block, thread const Packed& m, const BOOK_SPACE uint4* book, uint row, uint index) {
  const uint number = row * (m.cols / 32) + index;
#if defined(IS_MXFP8)
  const device uint* words = (const device uint*)m.codes + ulong(number) * 8;
  UNROLL for (uint i = 0; i < 32; i += 4) {
    const half2 even = e4m3_pair(words[i / 4] << 8), odd = e4m3_pair(words[i / 4]);
    block.codes[i] = even.x, block.codes[i + 1] = odd.x, block.codes[i + 2] = even.y, block.codes[i + 3] = odd.y;
  }
  block.scales[0] = power_of_two(m.scales[number]);
#else
  const device uint* words = (const device uint*)m.codes + ulong(number) * 4;
  UNROLL for (uint i = 0; i < 4; i++) e2m1_bytes(block.codes + 8 * i, block.codes + 8 * i + 1, 2, words[i]);
  const half2 scales = e4m3_pair(uint(m.scales[2 * number]) << 8 | uint(m.scales[2 * number + 1]) << 24);
  block.scales[0] = 256.0f * float(scales.x);
  block.scales[1] = 256.0f * float(scales.y);
#endif
}

inline float row_scale(thread const Packed& m, uint row) { return 1.0f; }
