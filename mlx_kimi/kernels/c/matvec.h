// Products of packed matrices with one vector each. Weights go from memory to the registers and no further.

typedef struct {
  Form form;
  const Parts *parts;
  const float *x;
  long x_stride;
  float *y;
} Matvecs;

// Four rows share each load of x.
INLINE void matvec_with(enum Decoder d, const Form *f, const Parts *p, long first, long end, const float *x, float *y) {
  const long bits = bits_of(d, f), span = span_of(d);
  for (long row = first; row < end; row += 4) {
    vf sums[4][2] = {0};
    float4 tails = {0};
    // Memory is asked, in order, for what comes next: the next four rows, or their share of the next VQ block.
    const u8 *ahead = p->codes + (row + (is_vq(d) ? VQ_BLOCK : 4)) * f->cols / 8 * bits;
    for (long col = 0; col < f->cols; col += CHUNK) {
      long count = MIN(CHUNK, f->cols - col), start = 0;
      Chunk c[4];
      UNROLL for (int r = 0; r < 4; r++) open_chunk(d, f, p, MIN(row + r, end - 1), col, count, &c[r]);
      for (; start + span <= count; start += span, ahead += 4 * span / 8 * bits) {
        for (long line = 0; line < 4 * span / 8 * bits; line += 64) __builtin_prefetch(ahead + line, 0, 2);
        UNROLL for (long i = 0; i < span; i += LANES) {
          vf inputs = load(x + col + start + i);
          UNROLL for (int r = 0; r < 4; r++)
            sums[r][LANES > 8 && i / LANES % 2] += decode(d, f, p, &c[r], start, i) * inputs;
        }
      }
      for (; start < count; start++)
        for (int r = 0; r < 4; r++) tails[r] += decode_tail(f, p, &c[r], start) * x[col + start];
    }
    UNROLL for (int r = 0; r < 4; r++) sums[r][0] += sums[r][1];
    float4 four = sum_each(sums[0][0], sums[1][0], sums[2][0], sums[3][0]) + tails;
    for (int r = 0; r < MIN(4, end - row); r++) y[row + r] = four[r];
  }
}

static void matvec_task(const void *job, long index) {
  const Matvecs *m = job;
  const Form f = m->form;
  long blocks = CEIL_DIV(f.rows, MATVEC_ROWS), which = index / blocks, first = index % blocks * MATVEC_ROWS;
  const Parts p = m->parts[which];
  float *x = scratch();  // MLX's arrays are not aligned, and loads that cross cache lines cost double
  memcpy(x, m->x + which * m->x_stride, 4 * f.cols);
  if (f.kind == GGML) return ggml_matvec(&f, &p, first, MIN(first + MATVEC_ROWS, f.rows), x, m->y + which * f.rows);
  switch (decoder_of(&f)) {
#define MATVEC(d) \
  case d: return matvec_with(d, &f, &p, first, MIN(first + MATVEC_ROWS, f.rows), x, m->y + which * f.rows);
    EACH_DECODER(MATVEC)
  }
}

// y[i] = matrix i times the vector at x + i · x_stride, for `count` matrices of one form.
void EXPORT(matvecs)(const Form *form, const Parts *parts, long count, const float *x, long x_stride, float *y) {
#ifdef HAS_AVX2
  if (form->kind == GGML && ggml_integer_matvecs(form, parts, count, x, x_stride, y)) return;
#endif
#ifdef HAS_NIBBLE_PRODUCTS
  if (decoder_of(form) == D_AFFINE4_WIDE) {
    for (long i = 0; i < count; i++) integer_matvec(form, parts + i, x + i * x_stride, y + i * form->rows);
    return;
  }
#endif
#ifdef HAS_VQ_TABLES
  if (decoder_of(form) == D_VQ3R && vq_matvecs(form, parts, count, x, x_stride, y)) return;
#endif
  Matvecs job = {*form, parts, x, x_stride, y};
  parallel_for(count * CEIL_DIV(form->rows, MATVEC_ROWS), matvec_task, &job);
}
