// Arithmetic on a decoder's blocks of weights. This header is included after one of the decode_*.h: see packed.h.

#define BLOCK_WEIGHTS (8 * RUNS)
#define SCALE_WEIGHTS (BLOCK_WEIGHTS / SCALES)

// The inputs that one block is multiplied by, prepared once for all the rows that a thread computes.
struct Inputs {
  float x[BLOCK_WEIGHTS];  // Each input, divided by 2^code_shift.
  float sums[SCALES];      // The sum of each scale's inputs, divided by UNIT. The offsets are multiplied by these.
};

inline void load_inputs(thread Inputs& inputs, const device uchar* x, uint index) {
  UNROLL for (uint run = 0; run < RUNS; run++) {
    const device uchar* first = advance(X_KIND, x, run_column(index, run));
    UNROLL for (uint j = 0; j < 8; j++) inputs.x[8 * run + j] = LOAD(first, j);
  }
  UNROLL for (uint s = 0; s < SCALES; s++) {
    float sum = inputs.x[s * SCALE_WEIGHTS];
    UNROLL for (uint i = 1; i < SCALE_WEIGHTS; i++) sum += inputs.x[s * SCALE_WEIGHTS + i];
    inputs.sums[s] = sum * (1.0f / UNIT);
  }
  UNROLL for (uint i = 0; i < BLOCK_WEIGHTS; i++) inputs.x[i] *= 1.0f / float(1 << code_shift(i));
}

// Returns `sum` plus the block's dot product divided by UNIT, without dequantizing any single weight.
inline float add_dot(float sum, thread const Block& block, thread const Inputs& inputs) {
  UNROLL for (uint s = 0; s < SCALES; s++) {
    const uint first = s * SCALE_WEIGHTS;
    float product = float(block.codes[first]) * inputs.x[first];
    UNROLL for (uint i = 1; i < SCALE_WEIGHTS; i++)
      product = fma(float(block.codes[first + i]), inputs.x[first + i], product);
    sum = fma(block.scales[s], product, sum);
    if (HAS_OFFSETS) sum = fma(block.offsets[s], inputs.sums[s], sum);
  }
  return sum;
}

// Dequantizes weight i of a block, for products in which several tokens share the weight.
inline float weight_of(thread const Block& block, uint i) {
  const float code = float(block.codes[i]);
  const float scale = block.scales[i / SCALE_WEIGHTS] * (UNIT / float(1 << code_shift(i)));
  return HAS_OFFSETS ? fma(code, scale, block.offsets[i / SCALE_WEIGHTS]) : code * scale;
}

// Decodes a block as `decode` does, except that a block past the end of the row gets weights of zero.
inline void decode_or_zeros(thread Block& block, thread const Packed& m, const BOOK_SPACE uint4* book,
                            uint row, uint index) {
  const uint blocks = m.cols / BLOCK_WEIGHTS;
  decode(block, m, book, row, min(index, blocks - 1));
  UNROLL for (uint s = 0; s < SCALES; s++) {
    block.scales[s] = index < blocks ? block.scales[s] : 0.0f;
    if (HAS_OFFSETS) block.offsets[s] = index < blocks ? block.offsets[s] : 0.0f;
  }
}
