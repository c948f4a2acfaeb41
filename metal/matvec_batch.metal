// Products of packed matrices with up to 16 vectors each, which share every decoded block. Jobs are as in matvec.metal.
//
// A lane decodes its block straight into its places in the fragments of W, so nothing passes through threadgroup
// memory. Column 2 q + e of fragment s is weight s of half e of the block of the row's lane q. The inputs follow suit.
//
// Grid: THREADS threads for each THREADS / 2 rows, by the jobs. A SIMD-group has 16 rows.
constexpr uint HALF_BLOCK = BLOCK_WEIGHTS / 2, TILE_ROWS = THREADS / 2;
threadgroup uint4 staged_book[STAGED_BOOK_SIZE + 1];

const uint t = thread_index_in_threadgroup, lane_row = fragment_row(t % 32), lane_column = fragment_column(t % 32);
const device Job& job = ((const device Job*)jobs)[threadgroup_position_in_grid.y];
const uint count = uint(job.count), rows = uint(job.rows), blocks = cols / BLOCK_WEIGHTS;
const uint tile_start = threadgroup_position_in_grid.x * TILE_ROWS, first_row = tile_start + t / 32 * 16 + lane_row;
if (tile_start >= rows) return;

float2 gates[2][2], sums[2][2];  // [eight vectors][eight rows]
UNROLL for (uint i = 0; i < 4; i++) sums[i / 2][i % 2] = float2(0.0f);
for (uint which = 0; which < matrices; which++) {
  const Packed packed = PACKED_AT(job.matrices[which]);
  const BOOK_SPACE uint4* book = stage_book(staged_book, which ? BYTES(book1) : BYTES(book0), t);
  const device uchar* vectors = advance(X_KIND, BYTES(x), job.x_start);

  UNROLL for (uint i = 0; i < 4; i++) gates[i / 2][i % 2] = sums[i / 2][i % 2], sums[i / 2][i % 2] = float2(0.0f);

  // The main loop. Rows and vectors past the last repeat it, and are not written.
  for (uint first = 0; first < blocks; first += 4) {
    Block decoded[2];
    UNROLL for (uint r = 0; r < 2; r++)
      decode_or_zeros(decoded[r], packed, book, min(first_row + 8 * r, rows - 1), first + lane_column / 2);

    const uint index = min(first + lane_row / 2, blocks - 1), first_weight = lane_row % 2 * HALF_BLOCK;
    UNROLL for (uint step = 0; step < HALF_BLOCK; step += 4) {
      float2 weights[2][4];
      UNROLL for (uint r = 0; r < 2; r++) UNROLL for (uint s = 0; s < 4; s++)
        weights[r][s] = float2(weight_of(decoded[r], step + s), weight_of(decoded[r], HALF_BLOCK + step + s));
      const uint column = run_column(index, first_weight / 8 + step / 8) + first_weight % 8 + step % 8;
      UNROLL for (uint f = 0; f < 2; f++) {
        if (f && count <= 8) continue;
        const device uchar* even = advance(X_KIND, vectors, min(8 * f + lane_column, count - 1) * x_stride + column);
        const device uchar* odd = advance(X_KIND, vectors, min(8 * f + lane_column + 1, count - 1) * x_stride + column);
        UNROLL for (uint s = 0; s < 4; s++) UNROLL for (uint r = 0; r < 2; r++)
          sums[f][r] = multiply_add(weights[r][s], float2(LOAD(even, s), LOAD(odd, s)), sums[f][r]);
      }
    }
  }
  UNROLL for (uint i = 0; i < 4; i++) sums[i / 2][i % 2] *= row_scale(packed, min(first_row + i % 2 * 8, rows - 1));
}

UNROLL for (uint f = 0; f < 2; f++) UNROLL for (uint i = 0; i < 4; i++) {
  const uint n = 8 * f + lane_column + i % 2, row = first_row + i / 2 * 8;
  const float gate = gates[f][i / 2][i % 2], result = sums[f][i / 2][i % 2];
  if (n < count && row < rows)
    STORE(y, job.y_start + n * job.y_stride + row, matrices == 2 ? activate(gate, result, caps) : result);
}
