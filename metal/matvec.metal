// Products of packed matrices with one vector each. With two `matrices` a job is an expert's gate and up, and the
// result is their activation.
//
// Grid: THREADS threads for each THREADS / 4 rows, by the jobs. Sixteen lanes share four rows, and take their blocks
// in turn.
constexpr uint LANES = 16, THREAD_ROWS = 4, TILE_ROWS = THREADS / LANES * THREAD_ROWS;
threadgroup uint4 staged_book[STAGED_BOOK_SIZE + 1];

const uint t = thread_index_in_threadgroup, lane = t % LANES;
const device Job& job = ((const device Job*)jobs)[threadgroup_position_in_grid.y];
const uint rows = uint(job.rows), tile_start = threadgroup_position_in_grid.x * TILE_ROWS;
const uint first_row = tile_start + t / LANES * THREAD_ROWS;
if (tile_start >= rows) return;

// A job with no vector keeps a row that an earlier dispatch computed, which spares a dispatch to merge the two.
if (job.count == 0) {
  const ulong at = job.y_start + tile_start + t;
  if (t < TILE_ROWS && tile_start + t < rows) STORE(y, at, previous[at]);
  return;
}

float gate = 0.0f;
for (uint which = 0; which < matrices; which++) {
  const Packed packed = PACKED_AT(job.matrices[which]);
  const BOOK_SPACE uint4* book = stage_book(staged_book, which ? BYTES(book1) : BYTES(book0), t);
  const device uchar* vector = advance(X_KIND, BYTES(x), job.x_start);

  float sums[THREAD_ROWS];
  UNROLL for (uint r = 0; r < THREAD_ROWS; r++) sums[r] = 0.0f;

  // The main loop. Rows past the last repeat it, and are not written.
  for (uint index = lane; index < cols / BLOCK_WEIGHTS; index += LANES) {
    Inputs inputs;
    load_inputs(inputs, vector, index);
    UNROLL for (uint r = 0; r < THREAD_ROWS; r++) {
      Block block;
      decode(block, packed, book, min(first_row + r, rows - 1), index);
      sums[r] = add_dot(sums[r], block, inputs);
    }
  }

  // Add up the lanes. Each of the first two shuffles halves the rows that a lane keeps, and lane r ends with row r.
  const bool odd = lane & 1, upper = lane & 2;
  const float low = (odd ? sums[1] : sums[0]) + simd_shuffle_xor(odd ? sums[0] : sums[1], ushort(1));
  const float high = (odd ? sums[3] : sums[2]) + simd_shuffle_xor(odd ? sums[2] : sums[3], ushort(1));
  float result = (upper ? high : low) + simd_shuffle_xor(upper ? low : high, ushort(2));
  result += simd_shuffle_xor(result, ushort(4));
  result += simd_shuffle_xor(result, ushort(8));
  if (lane < THREAD_ROWS && first_row + lane < rows) {
    result *= UNIT * row_scale(packed, first_row + lane);
    if (which + 1 < matrices) gate = result;
    else STORE(y, job.y_start + first_row + lane, which ? activate(gate, result, caps) : result);
  }
}
