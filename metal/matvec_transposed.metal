// Products of the transposes of packed matrices with vectors: Wᵀ x. Jobs are as in matvec.metal, with one matrix.
//
// Grid: a SIMD-group for each four blocks of a row and each vector, by the jobs. Eight lanes share a block's columns,
// and take the rows in turn.
constexpr uint LANES = 8;

const uint t = thread_index_in_threadgroup, lane = t % LANES, blocks = cols / BLOCK_WEIGHTS;
const device Job& job = ((const device Job*)jobs)[threadgroup_position_in_grid.y];
const uint count = uint(job.count), rows = uint(job.rows), n = threadgroup_position_in_grid.x % count;
const uint index = threadgroup_position_in_grid.x / count * 4 + t / LANES;
const Packed packed = PACKED_AT(job.matrices[0]);

float sums[BLOCK_WEIGHTS];
UNROLL for (uint i = 0; i < BLOCK_WEIGHTS; i++) sums[i] = 0.0f;

// The main loop.
for (uint row = lane; row < rows; row += LANES) {
  Block block;
  decode(block, packed, (const device uint4*)book0, row, min(index, blocks - 1));
  const float input = LOAD(x, job.x_start + ulong(n) * x_stride + row) * row_scale(packed, row);
  UNROLL for (uint i = 0; i < BLOCK_WEIGHTS; i++) sums[i] = fma(weight_of(block, i), input, sums[i]);
}

// Each lane writes one column of each run.
UNROLL for (uint run = 0; run < RUNS; run++) {
  float kept = 0.0f;
  UNROLL for (uint j = 0; j < 8; j++) {
    const float sum = lane_sum<LANES>(sums[8 * run + j]);
    if (lane == j) kept = sum;
  }
  if (index < blocks) STORE(y, job.y_start + n * job.y_stride + run_column(index, run) + lane, kept);
}
