// The two products of float matrices that everything else is made of, tiled for the registers.
// A matrix is a pointer and a row stride. A token's result never depends on the tokens beside it.

INLINE void dot_tile(const int tokens, const float *x, long xs, const float *w, long ws, long rows, long count,
                     float *y, long ys) {
  const float *row[4];
  UNROLL for (int r = 0; r < 4; r++) row[r] = w + MIN(r, rows - 1) * ws;
  vf sums[TILE_TOKENS][4];
  UNROLL for (int t = 0; t < tokens; t++) UNROLL for (int r = 0; r < 4; r++) sums[t][r] = (vf){0};
  for (long i = 0; i < count; i += LANES) {
    vf inputs[TILE_TOKENS];
    UNROLL for (int t = 0; t < tokens; t++) inputs[t] = load(x + t * xs + i);
    UNROLL for (int r = 0; r < 4; r++) {
      vf weights = load(row[r] + i);
      UNROLL for (int t = 0; t < tokens; t++) sums[t][r] += weights * inputs[t];
    }
  }
  UNROLL for (int t = 0; t < tokens; t++) {
    float4 four = sum_each(sums[t][0], sums[t][1], sums[t][2], sums[t][3]);
    if (rows >= 4) *(float4 *)(y + t * ys) += four;
    else for (int r = 0; r < rows; r++) y[t * ys + r] += four[r];
  }
}

INLINE void blend_tile(const int tokens, const int vectors, const float *x, long xs, const float *w, long ws,
                       long rows, float *y, long ys) {
  vf sums[TILE_TOKENS][4];
  UNROLL for (int t = 0; t < tokens; t++) UNROLL for (int v = 0; v < vectors; v++) sums[t][v] = (vf){0};
  for (long r = 0; r < rows; r++)
    UNROLL for (int t = 0; t < tokens; t++)
      UNROLL for (int v = 0; v < vectors; v++) sums[t][v] += load(w + r * ws + v * LANES) * x[t * xs + r];
  UNROLL for (int t = 0; t < tokens; t++)
    UNROLL for (int v = 0; v < vectors; v++) *(vf *)(y + t * ys + v * LANES) += sums[t][v];
}

// Runs a statement for each tile of tokens, with `x` and `y` at the tile and `n`, its size, a constant.
#define EACH_TOKEN_TILE(...)                                                                     \
  for (; tokens > 0; tokens -= TILE_TOKENS, x += TILE_TOKENS * xs, y += TILE_TOKENS * ys)        \
    UNROLL for (int n = 1; n <= TILE_TOKENS; n++) if (n == MIN(tokens, TILE_TOKENS)) { __VA_ARGS__ }

// y[tokens, rows] += x[tokens, count] · w[rows, count]ᵀ, where LANES divides `count`.
static void add_dots(const float *x, long xs, long tokens, const float *w, long ws, long rows, long count, float *y,
                     long ys) {
  EACH_TOKEN_TILE(for (long r = 0; r < rows; r += 4) dot_tile(n, x, xs, w + r * ws, ws, rows - r, count, y + r, ys);)
}

// y[tokens, count] += x[tokens, rows] · w[rows, count], where LANES divides `count`.
static void add_blends(const float *x, long xs, long tokens, const float *w, long ws, long rows, long count, float *y,
                       long ys) {
  EACH_TOKEN_TILE(long i = 0;
                  for (; i + 4 * LANES <= count; i += 4 * LANES) blend_tile(n, 4, x, xs, w + i, ws, rows, y + i, ys);
                  for (; i < count; i += LANES) blend_tile(n, 1, x, xs, w + i, ws, rows, y + i, ys);)
}
