// Residual VQ with STAGES indices of BITS bits: VQ3R, VQ2R and VQ4P. A block is one vector of eight weights, the sum of
// a codebook entry from each stage. The indices of 64 rows are interleaved at each position.
#define RUNS 1
#define SCALES 1
#define UNIT 1.0f
#define HAS_OFFSETS 0
#define INDEX_BYTES (STAGES * BITS / 8)
typedef BlockOf<float, RUNS, SCALES> Block;

inline uint run_column(uint index, uint run) { return 8 * index; }
inline uint code_shift(uint i) { return 0; }

inline const device uchar* indices_at(thread const Packed& m, uint row, uint position) {
  return m.codes + ((row / 64 * (m.cols / 8) * 64 + row % 64) * INDEX_BYTES + position * (64 * INDEX_BYTES));
}

inline void decode(thread Block& block, thread const Packed& m, const BOOK_SPACE uint4* book, uint row, uint index) {
  const device uchar* bytes = indices_at(m, row, index);
  UNROLL for (uint stage = 0; stage < STAGES; stage++) {
#if BITS == 8
    const uint entry = bytes[stage];
#else
    const uint entry = (uint(bytes[0]) | uint(bytes[1]) << 8 | uint(bytes[2]) << 16) >> (6 * stage) & 63u;
#endif
    const uint4 vector = book[(stage << BITS) + entry];
    const float4 low = float4(as_type<half4>(vector.xy)), high = float4(as_type<half4>(vector.zw));
    UNROLL for (uint j = 0; j < 4; j++) {
      block.codes[j] = stage == 0 ? low[j] : block.codes[j] + low[j];
      block.codes[4 + j] = stage == 0 ? high[j] : block.codes[4 + j] + high[j];
    }
  }
  block.scales[0] = 1.0f;
}

inline float row_scale(thread const Packed& m, uint row) { return load_number(KIND_F16, m.scales, row); }
