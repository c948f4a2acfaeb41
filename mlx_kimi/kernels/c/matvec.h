// Products of packed matrices with one vector each. Weights are decoded in registers and never written to memory.

typedef struct {
  MatrixLayout layout;
  const Parts *parts;
  const float *x;
  long x_stride;
  float *y;
} Matvecs;

// Computes rows `first` to `end` - 1 of one product. Four rows share each load of x.
INLINE void matvec_with(enum Decoder d, const MatrixLayout *layout, const Parts *p, long first, long end,
                        const float *x, float *y) {
  const long bits = bits_of(d, layout), span = span_of(d);
  for (long row = first; row < end; row += 4) {
    vf sums[4][2] = {0};
    float4 tails = {0};
    // Prefetch, in address order, what comes next: the next four rows, or their share of the next VQ block.
    const u8 *ahead = p->codes + (row + (is_vq(d) ? VQ_BLOCK : 4)) * layout->cols / 8 * bits;
    for (long col = 0; col < layout->cols; col += CHUNK) {
      long count = MIN(CHUNK, layout->cols - col), start = 0;
      Chunk c[4];
      UNROLL for (int r = 0; r < 4; r++) open_chunk(d, layout, p, MIN(row + r, end - 1), col, count, &c[r]);
      for (; start + span <= count; start += span, ahead += 4 * span / 8 * bits) {
        for (long line = 0; line < 4 * span / 8 * bits; line += 64) __builtin_prefetch(ahead + line, 0, 2);
        UNROLL for (long i = 0; i < span; i += LANES) {
          vf inputs = load(x + col + start + i);
          UNROLL for (int r = 0; r < 4; r++)
            sums[r][LANES > 8 && i / LANES % 2] += decode(d, layout, p, &c[r], start, i) * inputs;
        }
      }
      for (; start < count; start++)
        for (int r = 0; r < 4; r++) tails[r] += decode_tail(layout, p, &c[r], start) * x[col + start];
    }
    UNROLL for (int r = 0; r < 4; r++) sums[r][0] += sums[r][1];
    float4 four = sum_each(sums[0][0], sums[1][0], sums[2][0], sums[3][0]) + tails;
    for (int r = 0; r < MIN(4, end - row); r++) y[row + r] = four[r];
  }
}

static void matvec_task(const void *job, long index) {
  const Matvecs *m = job;
  const MatrixLayout layout = m->layout;
  long blocks = CEIL_DIV(layout.rows, MATVEC_ROWS), which = index / blocks, first = index % blocks * MATVEC_ROWS;
  const Parts p = m->parts[which];
  float *x = scratch();  // Copy x: MLX's arrays are not aligned, and a load that crosses cache lines costs double.
  memcpy(x, m->x + which * m->x_stride, 4 * layout.cols);
  if (layout.kind == GGML)
    return ggml_matvec(&layout, &p, first, MIN(first + MATVEC_ROWS, layout.rows), x, m->y + which * layout.rows);
  switch (decoder_of(&layout)) {
#define MATVEC(d) \
  case d:         \
    return matvec_with(d, &layout, &p, first, MIN(first + MATVEC_ROWS, layout.rows), x, m->y + which * layout.rows);
    EACH_DECODER(MATVEC)
  }
}

// y[i] = matrix i times the vector at x + i · x_stride, for `count` matrices that have the same layout.
void EXPORT(matvecs)(const MatrixLayout *layout, const Parts *parts, long count, const float *x, long x_stride,
                     float *y) {
#ifdef HAS_AVX2
  if (layout->kind == GGML && ggml_integer_matvecs(layout, parts, count, x, x_stride, y)) return;
#endif
#ifdef HAS_NIBBLE_PRODUCTS
  if (decoder_of(layout) == D_AFFINE4_G128) {
    for (long i = 0; i < count; i++) integer_matvec(layout, parts + i, x + i * x_stride, y + i * layout->rows);
    return;
  }
#endif
#ifdef HAS_VQ_TABLES
  if (decoder_of(layout) == D_VQ3R && vq_matvecs(layout, parts, count, x, x_stride, y)) return;
#endif
  Matvecs job = {*layout, parts, x, x_stride, y};
  parallel_for(count * CEIL_DIV(layout->rows, MATVEC_ROWS), matvec_task, &job);
}
