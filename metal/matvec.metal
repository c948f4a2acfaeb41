// Products of packed [ROWS, COLS] matrices with up to TOKENS vectors each, which share the decoding.
// With MATRICES 2 they are an expert's gate and up, and the result is their activation.
//
// Grid: 256 threads for each tile of rows, by the jobs. A job is 16 numbers: its pool; three offsets for each
// of two matrices; its count of vectors; its first row in y; and its rows in x.
constexpr uint TILE_THREADS = ROW_THREADS > 8 ? ROW_THREADS : 8;  // that differ in rows
constexpr uint SLICES = 256 / TILE_THREADS;                       // that differ in columns
threadgroup half4 book[BOOK_SIZE + 1];
threadgroup float4 partial[256];

const uint t = thread_index_in_threadgroup;
const uint quad = ROW_THREADS > 1 ? t % TILE_THREADS : t / SLICES;
const uint slice = ROW_THREADS > 1 ? t / TILE_THREADS : t % SLICES;
const uint first_row = threadgroup_position_in_grid.x * (4 * TILE_THREADS);
const device ulong* job = jobs + 16 * threadgroup_position_in_grid.y;
const uint count = uint(job[7]);
const bool writes = t < 4 * TILE_THREADS && first_row + t < ROWS;
float results[MATRICES][TOKENS];

for (uint which = 0; which < MATRICES; which++) {
#if IN_TRUNK  // its parts are arrays of their own, bound in place of the pools
  const Packed matrix = {BYTES(pool0), BYTES(pool1), BYTES(pool2)};
#else
  const Packed matrix = PACKED_AT(POOL(job[0]), job + 1 + 3 * which);
#endif

  // Stage the codebook: look-ups would thrash the 8 KB first-level cache.
  const device half4* source = (const device half4*)(which == 0 ? book0 : book1);
  for (int i = t; i < BOOK_SIZE; i += 256) book[i] = source[i];
  threadgroup_barrier(mem_flags::mem_threadgroup);

  // Each thread sums four rows over its slice of the columns.
  float4 sums[TOKENS];
  const device float* inputs[TOKENS];
  for (uint n = 0; n < TOKENS; n++) {
    sums[n] = float4(0.0f);
    inputs[n] = x + job[9 + n] * COLS;
  }
  for (uint v = slice; v < COLS / 8; v += SLICES) {
    float4 w[8];
    decode(matrix, book, first_row + 4 * quad, v, w);
    for (uint n = 0; n < TOKENS; n++) {
      if (n >= count) break;
      float4 low = four_at(inputs[n] + 8 * v), high = four_at(inputs[n] + 8 * v + 4);
      for (uint r = 0; r < 4; r++) sums[n][r] += dot(w[2 * r], low) + dot(w[2 * r + 1], high);
    }
  }

  // One thread a row adds up the slices, in a fixed order.
  for (uint n = 0; n < TOKENS; n++) {
    if (n >= count) break;
    partial[slice * TILE_THREADS + quad] = sums[n];
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (writes) {
      float sum = 0.0f;
      for (uint s = 0; s < SLICES; s++) sum += partial[s * TILE_THREADS + t / 4][t % 4];
      results[which][n] = sum * row_scale(matrix, first_row + t);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
}

for (uint n = 0; n < TOKENS; n++) {
  if (!writes || n >= count) break;
  float first = results[0][n], last = results[MATRICES - 1][n];
  y[(job[8] + n) * ROWS + first_row + t] = MATRICES == 2 ? activate(first, last, GATE_CAP, UP_CAP, LIMIT) : first;
}
