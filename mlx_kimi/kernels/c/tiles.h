// The two float matrix products, x · wᵀ and x · w, on which matmul and attention are built, tiled to fit the registers.
// A matrix is a pointer and a row stride. A token's result never depends on the other tokens in its tile.

INLINE void dot_tile(const int tokens, const float *x, long x_stride, const float *w, long w_stride, long rows,
                     long count, float *y, long y_stride) {
  const float *row[4];
  UNROLL for (int r = 0; r < 4; r++) row[r] = w + MIN(r, rows - 1) * w_stride;
  vf sums[TILE_TOKENS][4];
  UNROLL for (int t = 0; t < tokens; t++) UNROLL for (int r = 0; r < 4; r++) sums[t][r] = (vf){0};
  for (long i = 0; i < count; i += LANES) {
    vf inputs[TILE_TOKENS];
    UNROLL for (int t = 0; t < tokens; t++) inputs[t] = load(x + t * x_stride + i);
    UNROLL for (int r = 0; r < 4; r++) {
      vf weights = load(row[r] + i);
      UNROLL for (int t = 0; t < tokens; t++) sums[t][r] += weights * inputs[t];
    }
  }
  UNROLL for (int t = 0; t < tokens; t++) {
    float4 four = sum_each(sums[t][0], sums[t][1], sums[t][2], sums[t][3]);
    if (rows >= 4) *(float4 *)(y + t * y_stride) += four;
    else for (int r = 0; r < rows; r++) y[t * y_stride + r] += four[r];
  }
}

INLINE void weighted_rows_tile(const int tokens, const int vectors, const float *x, long x_stride, const float *w,
                               long w_stride, long rows, float *y, long y_stride) {
  vf sums[TILE_TOKENS][4];
  UNROLL for (int t = 0; t < tokens; t++) UNROLL for (int v = 0; v < vectors; v++) sums[t][v] = (vf){0};
  for (long r = 0; r < rows; r++)
    UNROLL for (int t = 0; t < tokens; t++)
      UNROLL for (int v = 0; v < vectors; v++) sums[t][v] += load(w + r * w_stride + v * LANES) * x[t * x_stride + r];
  UNROLL for (int t = 0; t < tokens; t++)
    UNROLL for (int v = 0; v < vectors; v++) *(vf *)(y + t * y_stride + v * LANES) += sums[t][v];
}

// Runs a statement for each tile of tokens. In it, `x` and `y` point at the tile, and the constant `n` is its size.
#define EACH_TOKEN_TILE(...)                                                                          \
  for (; tokens > 0; tokens -= TILE_TOKENS, x += TILE_TOKENS * x_stride, y += TILE_TOKENS * y_stride) \
    UNROLL for (int n = 1; n <= TILE_TOKENS; n++) if (n == MIN(tokens, TILE_TOKENS)) { __VA_ARGS__ }

// y[tokens, rows] += x[tokens, count] · w[rows, count]ᵀ, where LANES divides `count`.
static void add_dots(const float *x, long x_stride, long tokens, const float *w, long w_stride, long rows, long count,
                     float *y, long y_stride) {
  EACH_TOKEN_TILE(for (long r = 0; r < rows; r += 4)
                    dot_tile(n, x, x_stride, w + r * w_stride, w_stride, rows - r, count, y + r, y_stride);)
}

// y[tokens, count] += x[tokens, rows] · w[rows, count], where LANES divides `count`.
static void add_weighted_rows(const float *x, long x_stride, long tokens, const float *w, long w_stride, long rows,
                              long count, float *y, long y_stride) {
  EACH_TOKEN_TILE(long i = 0;
                  for (; i + 4 * LANES <= count; i += 4 * LANES)
                    weighted_rows_tile(n, 4, x, x_stride, w + i, w_stride, rows, y + i, y_stride);
                  for (; i < count; i += LANES)
                    weighted_rows_tile(n, 1, x, x_stride, w + i, w_stride, rows, y + i, y_stride);)
}
