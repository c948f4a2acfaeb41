// Products of packed matrices with up to 64 vectors each, in float32: one dispatch serves many experts. Jobs are as in
// matvec.metal. Each step decodes 64 rows by 32 columns into threadgroup memory, so no weight is ever written out.
//
// Grid: 256 threads for each 64 rows, by the jobs. A SIMD-group multiplies 16 rows by every other eight of the vectors.
constexpr uint TILE = 64, STEP = 32, STEP_BLOCKS = STEP / BLOCK_WEIGHTS;
constexpr uint STRIDE = STEP + 4;  // padded, so that the rows of a fragment fall in different banks
threadgroup float4 weight_tile[TILE * STRIDE / 4], x_tile[TILE * STRIDE / 4];
threadgroup uint4 staged_book[STAGED_BOOK_SIZE + 1];

const uint t = thread_index_in_threadgroup, lane_row = fragment_row(t % 32), lane_column = fragment_column(t % 32);
const uint simd_row = t / 32 % 4 * 16, simd_vector = t / 128 * 8;
const device Job& job = ((const device Job*)jobs)[threadgroup_position_in_grid.y];
const uint count = uint(job.count), rows = uint(job.rows), first_row = threadgroup_position_in_grid.x * TILE;
const uint blocks = cols / BLOCK_WEIGHTS;
if (first_row >= rows) return;

// Where this thread writes to the tiles, and where its lane reads its fragments.
threadgroup float4* decoded = weight_tile + t % TILE * (STRIDE / 4) + t / TILE * (BLOCK_WEIGHTS / 4);
threadgroup float4* copied = x_tile + t / 4 * (STRIDE / 4) + t % 4 * 2;
const threadgroup float* lane_weights =
    (const threadgroup float*)weight_tile + (simd_row + lane_column) * STRIDE + lane_row;
const threadgroup float2* lane_inputs =
    (const threadgroup float2*)x_tile + ((simd_vector + lane_row) * STRIDE + lane_column) / 2;

float2 gates[4][2], sums[4][2];  // [eight vectors][eight rows]
UNROLL for (uint i = 0; i < 8; i++) sums[i / 2][i % 2] = float2(0.0f);
for (uint which = 0; which < matrices; which++) {
  const Packed packed = PACKED_AT(job.matrices[which]);
  const BOOK_SPACE uint4* book = stage_book(staged_book, which ? BYTES(book1) : BYTES(book0), t);
  const device uchar* vector = advance(X_KIND, BYTES(x), job.x_start + ulong(min(t / 4, count - 1)) * x_stride);

  UNROLL for (uint i = 0; i < 8; i++) gates[i / 2][i % 2] = sums[i / 2][i % 2], sums[i / 2][i % 2] = float2(0.0f);

  // The main loop. Both tiles hold columns in the order of the blocks. Rows and vectors past the last repeat it.
  for (uint first = 0; first < blocks; first += STEP_BLOCKS) {
    // Decode the weights.
    if (t < TILE * STEP_BLOCKS) {
      Block block;
      decode_or_zeros(block, packed, book, min(first_row + t % TILE, rows - 1), first + t / TILE);
      UNROLL for (uint i = 0; i < BLOCK_WEIGHTS; i += 4)
        decoded[i / 4] =
            float4(weight_of(block, i), weight_of(block, i + 1), weight_of(block, i + 2), weight_of(block, i + 3));
    }

    // Copy the inputs: each thread takes a run of eight.
    const device uchar* run = advance(X_KIND, vector, run_column(min(first + t % 4 / RUNS, blocks - 1), t % 4 % RUNS));
    UNROLL for (uint i = 0; i < 8; i += 4)
      copied[i / 4] = float4(LOAD(run, i), LOAD(run, i + 1), LOAD(run, i + 2), LOAD(run, i + 3));
    threadgroup_barrier(mem_flags::mem_threadgroup);

    // Multiply, as x Wᵀ, the fragments that hold any vectors. Half of the step at a time keeps fewer registers.
    UNROLL for (uint column = 0; column < STEP; column += 16) {
      float2 weights[2][2];
      UNROLL for (uint k = 0; k < 2; k++) UNROLL for (uint r = 0; r < 2; r++) {
        const threadgroup float* pair = lane_weights + 8 * r * STRIDE + column + 8 * k;
        weights[k][r] = float2(pair[0], pair[STRIDE]);
      }
      UNROLL for (uint f = 0; f < 4; f++) {
        if (16 * f + simd_vector >= count) continue;
        UNROLL for (uint k = 0; k < 2; k++) {
          const float2 inputs = lane_inputs[(16 * f * STRIDE + column + 8 * k) / 2];
          UNROLL for (uint r = 0; r < 2; r++) sums[f][r] = multiply_add(inputs, weights[k][r], sums[f][r]);
        }
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
  UNROLL for (uint i = 0; i < 4; i++) {
    const float scale = row_scale(packed, min(first_row + simd_row + i / 2 * 8 + lane_column + i % 2, rows - 1));
    UNROLL for (uint f = 0; f < 4; f++) sums[f][i / 2][i % 2] *= scale;
  }
}

UNROLL for (uint f = 0; f < 4; f++) UNROLL for (uint i = 0; i < 4; i++) {
  const uint n = 16 * f + simd_vector + lane_row, row = first_row + simd_row + i / 2 * 8 + lane_column + i % 2;
  const float gate = gates[f][i / 2][i % 2], result = sums[f][i / 2][i % 2];
  if (n < count && row < rows)
    STORE(y, job.y_start + n * job.y_stride + row, matrices == 2 ? activate(gate, result, caps) : result);
}
