// A packed [ROWS, COLS] matrix as float32, for products with many tokens.
// Grid: 256 threads for each 64 rows. `offsets` holds those of the codes, the scales and the biases.
threadgroup half4 book[BOOK_SIZE + 1];

const uint t = thread_index_in_threadgroup;
const uint row = threadgroup_position_in_grid.x * 64 + 4 * (t / 16);
const Packed matrix = PACKED_AT(BYTES(pool), offsets);

for (int i = t; i < BOOK_SIZE; i += 256) book[i] = ((const device half4*)codebook)[i];
threadgroup_barrier(mem_flags::mem_threadgroup);

// Neighbouring threads take neighbouring columns: ten times more is written than read.
for (uint v = t % 16; v < COLS / 8; v += 16) {
  float4 w[8];
  decode(matrix, book, row, v, w);
  for (uint r = 0; r < 4 && row + r < ROWS; r++) {
    device float4* out = (device float4*)y + 2 * OCTET(row + r, v);
    float scale = row_scale(matrix, row + r);
    out[0] = w[2 * r] * scale;
    out[1] = w[2 * r + 1] * scale;
  }
}
