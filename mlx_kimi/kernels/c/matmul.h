// Products of a packed matrix with many tokens. Each weight is decoded once, into a panel that stays in cache.

enum {
  PANEL_ROWS = LANES > 8 ? 128 : 64,
  PANEL_COLS = 1024,
  PANEL_STRIDE = PANEL_COLS + 16,  // The padding spreads the rows over the cache's sets.
};

typedef struct {
  MatrixLayout layout;
  Parts parts;
  const float *x;
  long tokens;
  float *y;
  long heads, first, rows, transposed;  // Only per_head uses these.
} Matmul;

// y[tokens, rows] = x[tokens, all columns] · (some rows of the matrix)ᵀ
static void multiply_panel(const Matmul *m, long row, long rows, const float *x, long x_stride, float *y,
                           long y_stride) {
  float *panel = scratch(), *inputs = panel + PANEL_ROWS * PANEL_STRIDE;
  for (long t = 0; t < m->tokens; t++) memset(y + t * y_stride, 0, 4 * rows);
  for (long col = 0; col < m->layout.cols; col += PANEL_COLS) {
    long count = MIN(PANEL_COLS, m->layout.cols - col), whole = CEIL_DIV(count, LANES) * LANES;
    // Zero the end of each row's last vector, in the panel and in the inputs that follow it.
    for (long r = 0; whole > count && r < PANEL_ROWS + TILE_TOKENS; r++)
      store(panel + r * PANEL_STRIDE + whole - LANES, (vf){0});
    unpack_tile(m->layout, m->parts, row, rows, col, count, panel, PANEL_STRIDE);
    for (long t = 0; t < m->tokens; t += TILE_TOKENS) {
      long tokens = MIN(TILE_TOKENS, m->tokens - t);
      for (long i = 0; i < tokens; i++) memcpy(inputs + i * PANEL_STRIDE, x + (t + i) * x_stride + col, 4 * count);
      add_dots(inputs, PANEL_STRIDE, tokens, panel, PANEL_STRIDE, rows, whole, y + t * y_stride, y_stride);
    }
  }
}

static void matmul_task(const void *job, long index) {
  const Matmul *m = job;
  long row = index * PANEL_ROWS;
  multiply_panel(m, row, MIN(PANEL_ROWS, m->layout.rows - row), m->x, m->layout.cols, m->y + row, m->layout.rows);
}

// y[tokens, rows] = x[tokens, cols] · matrixᵀ
void EXPORT(matmul)(const MatrixLayout *layout, const Parts *parts, const float *x, long tokens, float *y) {
  Matmul job = {.layout = *layout, .parts = *parts, .x = x, .tokens = tokens, .y = y};
  parallel_for(CEIL_DIV(layout->rows, PANEL_ROWS), matmul_task, &job);
}

static void per_head_task(const void *job, long head) {
  const Matmul *m = job;
  long cols = m->layout.cols, in = m->transposed ? m->rows : cols, out = m->transposed ? cols : m->rows;
  long first = head * (m->layout.rows / m->heads) + m->first, x_stride = m->heads * in, y_stride = m->heads * out;
  const float *x = m->x + head * in;
  float *y = m->y + head * out;
  for (long t = 0; t < m->tokens; t++) memset(y + t * y_stride, 0, 4 * out);
  for (long r = 0; r < m->rows; r += PANEL_ROWS) {
    long rows = MIN(PANEL_ROWS, m->rows - r);
    if (!m->transposed) multiply_panel(m, first + r, rows, x, x_stride, y + r, y_stride);
    for (long col = 0; m->transposed && col < cols; col += PANEL_COLS) {
      long count = MIN(PANEL_COLS, cols - col);
      unpack_tile(m->layout, m->parts, first + r, rows, col, count, scratch(), count + 16);
      add_weighted_rows(x + r, x_stride, m->tokens, scratch(), count + 16, rows, count, y + col, y_stride);
    }
  }
}

// Multiplies each head of x[tokens, heads, ·] by `rows` rows, starting at `first`, of that head's block of the matrix.
void EXPORT(per_head)(const MatrixLayout *layout, const Parts *parts, const float *x, long tokens, long heads,
                      long first, long rows, long transposed, float *y) {
  Matmul job = {*layout, *parts, x, tokens, y, heads, first, rows, transposed};
  parallel_for(heads, per_head_task, &job);
}

static void unpack_task(const void *job, long index) {
  const Matmul *m = job;
  long row = index * PANEL_ROWS, rows = MIN(PANEL_ROWS, m->layout.rows - row), cols = m->layout.cols;
  for (long col = 0; col < cols; col += PANEL_COLS)
    unpack_tile(m->layout, m->parts, row, rows, col, MIN(PANEL_COLS, cols - col), m->y + row * cols + col, cols);
}

// Dequantizes the whole matrix into y[rows, cols].
void EXPORT(unpack)(const MatrixLayout *layout, const Parts *parts, float *y) {
  Matmul job = {.layout = *layout, .parts = *parts, .y = y};
  parallel_for(CEIL_DIV(layout->rows, PANEL_ROWS), unpack_task, &job);
}
