// Decodes MLX's affine quantization: codes of BITS bits, with a scale and a bias of type KIND for every GROUP codes.
// If CENTERED, the middle code is zero and no biases are stored. A block is 32 codes, which are BITS words.
#define RUNS 4
#define SCALES 1
#define UNIT INTEGER_UNIT
#define HAS_OFFSETS 1
typedef BlockOf<half, RUNS, SCALES> Block;

inline uint run_column(uint index, uint run) { return 32 * index + 8 * run; }

// A code is read in the 16 bits that start at its byte, or at its nibble if it would reach a half's exponent.
inline uint code_shift(uint i) { return BITS * i % 8 + BITS <= 11 ? BITS * i % 8 : BITS * i % 4; }

inline void decode(thread Block& block, thread const Packed& m, const BOOK_SPACE uint4* book, uint row, uint index) {
  const uint number = row * (m.cols / 32) + index, group = number / (GROUP / 32);
  const device uint* words = (const device uint*)m.codes + ulong(number) * BITS;

  // Both halves of a word are masked at once. Where both hold a code, the compiler keeps one mask for the two.
  UNROLL for (uint i = 0; i < 32; i++) {
    const uint start = BITS * i - code_shift(i), mask = ((1u << BITS) - 1) << code_shift(i);
    uint window = words[start / 32] >> start % 16;
    if (BITS * i % 32 + BITS > 32) window |= words[start / 32 + 1] << (32 - start % 16);
    block.codes[i] = as_type<half2>(window & (mask * 0x10001u))[start / 16 % 2];
  }
  block.scales[0] = load_number(KIND, m.scales, group);
  block.offsets[0] = CENTERED ? block.scales[0] * -float(1 << (BITS - 1)) : load_number(KIND, m.biases, group);
}

inline float row_scale(thread const Packed& m, uint row) { return 1.0f; }
