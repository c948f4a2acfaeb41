// Decodes GGUF's blocks to floats, on any processor: for dequantizing, and for products that have no integer kernel.

// Decodes `count` columns of a row. If x is null, stores them in `out`. Otherwise, returns partial dot products with x.
INLINE vf ggml_row(enum Ggml type, int block, int size, const u8 *b, const uint64_t *table, long count, const float *x,
                   float *out) {
  vf sums[2] = {0};
  for (long col = 0; col < count; col += block, b += size) {
    const BlockScales factors = scales_of(type, b);
    bytes32 codes[8];
    for (int line = 0; line < size; line += 64) __builtin_prefetch(b + 2048 + line, 0, 2);
    for (int s = 0; s < block / 32; s++) codes[s] = codes_of(type, b, s, table);
    for (int s = 0; s < block / 32; s++)
      UNROLL for (int half = 2 * s; half < 2 * s + 2; half++) {
        float scale = factors.d * (int8_t)factors.scale[half], min = factors.dmin * (int8_t)factors.min[half];
        UNROLL for (int i = 16 * half; i < 16 * half + 16; i += LANES) {
          vf weights = load_u8((const u8 *)codes + i) * scale - min;
          if (x) sums[half % 2] += weights * load(x + col + i);
          else store(out + col + i, weights);
        }
      }
  }
  return sums[0] + sums[1];
}

static void ggml_unpack(const MatrixLayout *layout, const Parts *p, long row, long rows, long col, long count,
                        float *out, long stride) {
  for (long r = 0; r < rows; r++) switch (layout->type) {
#define UNPACK_ROW(type, id, block, size)                                                                  \
  case type:                                                                                               \
    ggml_row(type, block, size, p->codes + ((row + r) * layout->cols + col) / block * size, layout->table, \
             count, NULL, out + r * stride);                                                               \
    break;
      EACH_GGML(UNPACK_ROW)
    }
}

static void ggml_matvec(const MatrixLayout *layout, const Parts *p, long first, long end, const float *x, float *y) {
  for (long row = first; row < end; row++) {
    vf sums = {0};
    if (!x) __builtin_unreachable();
    switch (layout->type) {
#define MULTIPLY_ROW(type, id, block, size)                                                         \
  case type:                                                                                        \
    sums = ggml_row(type, block, size, p->codes + row * layout->cols / block * size, layout->table, \
                    layout->cols, x, NULL);                                                         \
    break;
      EACH_GGML(MULTIPLY_ROW)
    }
    y[row] = sum_each(sums, sums, sums, sums)[0];
  }
}
