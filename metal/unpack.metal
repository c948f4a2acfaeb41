// A packed matrix as floating-point numbers of the kind Y_KIND. Its location is that of the only job.
// Grid: a thread for each block, padded to 256. Neighbouring threads write neighbouring columns.
const device Job& job = *(const device Job*)jobs;
const uint blocks = cols / BLOCK_WEIGHTS, row = thread_position_in_grid.x / blocks;
const uint index = thread_position_in_grid.x % blocks;
if (row >= job.rows) return;

const Packed packed = PACKED_AT(job.matrices[0]);
Block block;
decode(block, packed, (const device uint4*)book0, row, index);
const float scale = row_scale(packed, row);
UNROLL for (uint i = 0; i < BLOCK_WEIGHTS; i++)
  STORE(y, ulong(row) * cols + run_column(index, i / 8) + i % 8, weight_of(block, i) * scale);
