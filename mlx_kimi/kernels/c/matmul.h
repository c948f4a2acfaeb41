// Products of a packed matrix with many tokens. Each weight is decoded once, into a panel that stays in cache.

enum {
  PANEL_ROWS = LANES > 8 ? 128 : 64,
  PANEL_COLS = 1024,
  PANEL_STRIDE = PANEL_COLS + 16,  // spreads the rows over cache sets
};

typedef struct {
  Form form;
  Parts parts;
  const float *x;
  long tokens;
  float *y;
  long heads, first, rows, transposed;  // of per_head
} Matmul;

// y[tokens, rows] = x[tokens, all columns] · (some rows of the matrix)ᵀ
static void multiply_panel(const Matmul *m, long row, long rows, const float *x, long xs, float *y, long ys) {
  float *panel = scratch(), *inputs = panel + PANEL_ROWS * PANEL_STRIDE;
  for (long t = 0; t < m->tokens; t++) memset(y + t * ys, 0, 4 * rows);
  for (long col = 0; col < m->form.cols; col += PANEL_COLS) {
    long count = MIN(PANEL_COLS, m->form.cols - col), whole = CEIL_DIV(count, LANES) * LANES;
    for (long r = 0; whole > count && r < PANEL_ROWS + TILE_TOKENS; r++)  // of the inputs too, which follow it
      store(panel + r * PANEL_STRIDE + whole - LANES, (vf){0});
    unpack_tile(m->form, m->parts, row, rows, col, count, panel, PANEL_STRIDE);
    for (long t = 0; t < m->tokens; t += TILE_TOKENS) {
      long tokens = MIN(TILE_TOKENS, m->tokens - t);
      for (long i = 0; i < tokens; i++) memcpy(inputs + i * PANEL_STRIDE, x + (t + i) * xs + col, 4 * count);
      add_dots(inputs, PANEL_STRIDE, tokens, panel, PANEL_STRIDE, rows, whole, y + t * ys, ys);
    }
  }
}

static void matmul_task(const void *job, long index) {
  const Matmul *m = job;
  long row = index * PANEL_ROWS;
  multiply_panel(m, row, MIN(PANEL_ROWS, m->form.rows - row), m->x, m->form.cols, m->y + row, m->form.rows);
}

// y[tokens, rows] = x[tokens, cols] · matrixᵀ
void EXPORT(matmul)(const Form *form, const Parts *parts, const float *x, long tokens, float *y) {
  Matmul job = {.form = *form, .parts = *parts, .x = x, .tokens = tokens, .y = y};
  parallel_for(CEIL_DIV(form->rows, PANEL_ROWS), matmul_task, &job);
}

static void per_head_task(const void *job, long head) {
  const Matmul *m = job;
  long cols = m->form.cols, in = m->transposed ? m->rows : cols, out = m->transposed ? cols : m->rows;
  long first = head * (m->form.rows / m->heads) + m->first, xs = m->heads * in, ys = m->heads * out;
  const float *x = m->x + head * in;
  float *y = m->y + head * out;
  for (long t = 0; t < m->tokens; t++) memset(y + t * ys, 0, 4 * out);
  for (long r = 0; r < m->rows; r += PANEL_ROWS) {
    long rows = MIN(PANEL_ROWS, m->rows - r);
    if (!m->transposed) multiply_panel(m, first + r, rows, x, xs, y + r, ys);
    for (long col = 0; m->transposed && col < cols; col += PANEL_COLS) {
      long count = MIN(PANEL_COLS, cols - col);
      unpack_tile(m->form, m->parts, first + r, rows, col, count, scratch(), count + 16);
      add_blends(x + r, xs, m->tokens, scratch(), count + 16, rows, count, y + col, ys);
    }
  }
}

// The matrix is one block of rows for each head. x[tokens, heads, ·] meets `rows` rows of each, from `first`.
void EXPORT(per_head)(const Form *form, const Parts *parts, const float *x, long tokens, long heads, long first,
                      long rows, long transposed, float *y) {
  Matmul job = {*form, *parts, x, tokens, y, heads, first, rows, transposed};
  parallel_for(heads, per_head_task, &job);
}

static void unpack_task(const void *job, long index) {
  const Matmul *m = job;
  long row = index * PANEL_ROWS, rows = MIN(PANEL_ROWS, m->form.rows - row), cols = m->form.cols;
  for (long col = 0; col < cols; col += PANEL_COLS)
    unpack_tile(m->form, m->parts, row, rows, col, MIN(PANEL_COLS, cols - col), m->y + row * cols + col, cols);
}

// y[rows, cols] = the matrix
void EXPORT(unpack)(const Form *form, const Parts *parts, float *y) {
  Matmul job = {.form = *form, .parts = *parts, .y = y};
  parallel_for(CEIL_DIV(form->rows, PANEL_ROWS), unpack_task, &job);
}
