// Products of VQ3R matrices with one vector each, by look-up table: the alternative to matvec.metal for a single token.
// The vector's dot products with all 768 codebook entries are tabulated, two positions at a time. Eight weights then
// cost three look-ups of 4 bytes, where matvec.metal makes three of 16; but the table must be built.
//
// Grid: 256 threads for each 4096 rows in each of `splits` ranges of columns, by each matrix of each job. Jobs are as
// in matvec.metal. y is [job][matrix][split][row], and vq_table_sum.metal adds up the splits. 16 divides `cols`.
constexpr uint STEP = 2, QUADS = 4;  // positions in a table; runs of four rows that a thread sums
threadgroup float table[STEP * 768];

const uint t = thread_index_in_threadgroup, split = threadgroup_position_in_grid.x % splits;
const uint which = threadgroup_position_in_grid.y % matrices;
const device Job& job = ((const device Job*)jobs)[threadgroup_position_in_grid.y / matrices];
const uint rows = uint(job.rows), first_row = threadgroup_position_in_grid.x / splits * (1024 * QUADS) + 4 * t;
const Packed packed = PACKED_AT(job.matrices[which]);

// A thread keeps entry t of each stage in registers.
const device half4* book = (const device half4*)(which ? book1 : book0);
half4 entries[3][2];
UNROLL for (uint i = 0; i < 6; i++) entries[i / 2][i % 2] = book[i / 2 * 512 + 2 * t + i % 2];

float sums[QUADS][4];
UNROLL for (uint i = 0; i < 4 * QUADS; i++) sums[i / 4][i % 4] = 0.0f;

// The main loop.
const uint steps = cols / (8 * STEP);
for (uint step = steps * split / splits; step < steps * (split + 1) / splits; step++) {
  // Load the indices first, so that they arrive while the table is built. The indices of four rows fill three words.
  uint words[QUADS][STEP][3];
  UNROLL for (uint quad = 0; quad < QUADS; quad++) {
    const uint row = min(first_row + 1024 * quad, (rows - 1) / 4 * 4);
    const device uint* first = (const device uint*)indices_at(packed, row, STEP * step);
    UNROLL for (uint p = 0; p < STEP; p++) UNROLL for (uint i = 0; i < 3; i++) words[quad][p][i] = first[48 * p + i];
  }

  const device uchar* inputs = advance(X_KIND, BYTES(x), job.x_start + 8 * STEP * step);
  UNROLL for (uint p = 0; p < STEP; p++) {
    float run[8];
    UNROLL for (uint j = 0; j < 8; j++) run[j] = LOAD(inputs, 8 * p + j);
    UNROLL for (uint stage = 0; stage < 3; stage++) {
      float product = float(entries[stage][0].x) * run[0];
      UNROLL for (uint j = 1; j < 8; j++) product = fma(float(entries[stage][j / 4][j % 4]), run[j], product);
      table[768 * p + 256 * stage + t] = product;
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  UNROLL for (uint quad = 0; quad < QUADS; quad++) {
    if (first_row + 1024 * quad >= rows) continue;
    UNROLL for (uint p = 0; p < STEP; p++) UNROLL for (uint i = 0; i < 6; i++) {
      // Two of a word's bytes become addresses in the table at once, one in each half.
      const uint byte = i / 2 * 4 + i % 2, word = words[quad][p][i / 2];
      const uint starts = (3 * p + byte % 3) << 10 | (3 * p + (byte + 2) % 3) << 26;
      const ushort2 addresses = as_type<ushort2>(((i % 2 ? word >> 6 : word << 2) & 0x03fc03fcu) | starts);
      UNROLL for (uint h = 0; h < 2; h++)
        sums[quad][(byte + 2 * h) / 3] += *(const threadgroup float*)((const threadgroup uchar*)table + addresses[h]);
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

device float* results = y + ulong(threadgroup_position_in_grid.y * splits + split) * rows;
UNROLL for (uint i = 0; i < 4 * QUADS; i++) {
  const uint row = first_row + i / 4 * 1024 + i % 4;
  if (row < rows) results[row] = sums[i / 4][i % 4] * row_scale(packed, row);
}
