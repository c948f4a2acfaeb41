// VQ3R products with one vector each, by table: the second design for decoding.
// The vector's dot products with all 768 codebook entries are tabulated, eight positions at a time. A weight
// vector then costs three look-ups of 4 bytes, where matvec.metal makes three of 16; but the table must be built.
//
// Grid: 256 threads for each 1024 rows in each of SPLITS ranges of columns, by the jobs. Jobs are as in
// matvec.metal, with one matrix and one vector; those from the middle on use `book1`. y is [split][job][ROWS].
constexpr uint POSITIONS = COLS / 8, RANGE = (POSITIONS + SPLITS - 1) / SPLITS;
threadgroup float table[8 * 768];

const uint t = thread_index_in_threadgroup, split = threadgroup_position_in_grid.x % SPLITS;
const uint row = threadgroup_position_in_grid.x / SPLITS * 1024 + 4 * t;
const uint index = threadgroup_position_in_grid.y, count = jobs_shape[0];
const device ulong* job = jobs + 16 * index;
const Packed matrix = PACKED_AT(POOL(job[0]), job + 1);
const device float* input = x + job[9] * COLS;

// A thread keeps entry t of each stage in registers.
const device half4* book = (const device half4*)(2 * index < count ? book0 : book1);
float4 entries[6];
for (uint i = 0; i < 6; i++) entries[i] = float4(book[i / 2 * 512 + 2 * t + i % 2]);

float4 sums = float4(0.0f);
const uint end = min((split + 1) * RANGE, uint(POSITIONS));
for (uint first = split * RANGE; first < end; first += 8) {
  const uint positions = min(end - first, 8u);

  for (uint v = 0; v < positions; v++) {
    const float4 low = four_at(input + 8 * (first + v)), high = four_at(input + 8 * (first + v) + 4);
    for (uint stage = 0; stage < 3; stage++)
      table[v * 768 + stage * 256 + t] = dot(entries[2 * stage], low) + dot(entries[2 * stage + 1], high);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  for (uint v = 0; v < positions && row < ROWS; v++) {
    uint words[WIDTH];
    load_indices(matrix, row, first + v, words);
    for (uint r = 0; r < 4; r++)
      for (uint stage = 0; stage < 3; stage++) sums[r] += table[v * 768 + entry_of(words, r, stage)];
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

for (uint r = 0; r < 4 && row + r < ROWS; r++)
  y[(split * count + index) * ROWS + row + r] = sums[r] * row_scale(matrix, row + r);
