// Decodes unquantized floating-point weights of type KIND. A block is eight weights.
#define RUNS 1
#define SCALES 1
#define UNIT 1.0f
#define HAS_OFFSETS 0
typedef BlockOf<float, RUNS, SCALES> Block;

inline uint run_column(uint index, uint run) { return 8 * index; }
inline uint code_shift(uint i) { return 0; }

inline void decode(thread Block& block, thread const Packed& m, const BOOK_SPACE uint4* book, uint row, uint index) {
  const device uchar* first = advance(KIND, m.codes, 8 * ulong(row * (m.cols / 8) + index));
#if KIND == KIND_BF16
  UNROLL for (uint i = 0; i < 4; i++) {
    const uint pair = ((const device uint*)first)[i];
    block.codes[2 * i] = as_type<float>(pair << 16);
    block.codes[2 * i + 1] = as_type<float>(pair & 0xffff0000u);
  }
#else
  UNROLL for (uint i = 0; i < 8; i++) block.codes[i] = load_number(KIND, first, i);
#endif
  block.scales[0] = 1.0f;
}

inline float row_scale(thread const Packed& m, uint row) { return 1.0f; }
