// The product of a 4-bit affine matrix (groups of 128) with one vector, in integer arithmetic. This takes half the
// instructions of decoding to floats, which lets two cores keep up with memory.
//
// Each group of 128 inputs becomes 24-bit integers with one scale (its "unit"), which are as exact as float32. The
// integers are split into three planes of bytes.

typedef struct {
  MatrixLayout layout;
  Parts parts;
  const Planes *planes;
  const float *units, *sums;  // The unit and the sum of each group's inputs, followed by a vector of zeros.
  float *y;
} IntegerMatvec;

// Quantizes 128 inputs into `planes`, and returns their unit. The largest integer is 8e6, because that times sixteen
// codes of 15 still fits in 31 bits.
static float split_inputs(const float *restrict x, Planes *restrict planes) {
  uint32_t largest = to_bits(1e-30f), digits[128];
  for (int i = 0; i < 128; i++) largest = (to_bits(x[i]) & 0x7fffffff) > largest ? to_bits(x[i]) & 0x7fffffff : largest;
  float unit = from_bits(largest) / 8e6f;
  for (int i = 0; i < 128; i++) digits[i] = ((int32_t)rintf(x[i] / unit) + 0x8080) ^ 0x8080;  // Make each byte signed.
  UNROLL for (int plane = 0; plane < 3; plane++)
    for (int i = 0; i < 64; i++) {
      planes->even_and_odd[plane][0][i] = digits[2 * i] >> (16 - 8 * plane);
      planes->even_and_odd[plane][1][i] = digits[2 * i + 1] >> (16 - 8 * plane);
    }
  return unit;
}

static void integer_matvec_task(const void *job, long index) {
  const IntegerMatvec m = *(const IntegerMatvec *)job;
  const long end = MIN((index + 1) * MATVEC_ROWS, m.layout.rows);
  Chunk c[4] = {0};  // Zeroed, so that the values past a row's last scale are finite. They are multiplied by zero.
  for (long row = index * MATVEC_ROWS; row < end; row += 4) {
    vf sums[4] = {0};
    const u8 *ahead = m.parts.codes + (row + 4) * m.layout.cols / 2;
    for (long first = 0; first < m.layout.cols / 128; first += CHUNK / 128) {
      long groups = MIN(CHUNK / 128, m.layout.cols / 128 - first);
      UNROLL for (int r = 0; r < 4; r++) {
        open_chunk(D_AFFINE4_G128, &m.layout, &m.parts, MIN(row + r, end - 1), 128 * first, 128 * groups, &c[r]);
        for (long g = 0; g < groups; g += LANES) {
          sums[r] += load(c[r].bias + g) * load(m.sums + first + g);
          store(c[r].scale + g, load(c[r].scale + g) * load(m.units + first + g));
        }
      }
      for (long g = 0; g < groups; g++, ahead += 256)
        UNROLL for (int r = 0; r < 4; r++) {
          __builtin_prefetch(ahead + 64 * r, 0, 2);
          sums[r] += nibble_products(c[r].codes + 64 * g, m.planes + first + g) * c[r].scale[g];
        }
    }
    float4 four = sum_each(sums[0], sums[1], sums[2], sums[3]);
    for (int r = 0; r < MIN(4, end - row); r++) m.y[row + r] = four[r];
  }
}

static void integer_matvec(const MatrixLayout *layout, const Parts *parts, const float *x, float *y) {
  long groups = layout->cols / 128;
  Planes planes[groups];
  float units[groups + LANES], sums[groups + LANES];
  for (long g = 0; g < groups; g++) {
    vf sum = {0};
    for (int i = 0; i < 128; i += LANES) sum += load(x + 128 * g + i);
    units[g] = split_inputs(x + 128 * g, planes + g), sums[g] = sum_each(sum, sum, sum, sum)[0];
  }
  store(units + groups, (vf){0}), store(sums + groups, (vf){0});
  IntegerMatvec job = {*layout, *parts, planes, units, sums, y};
  parallel_for(CEIL_DIV(layout->rows, MATVEC_ROWS), integer_matvec_task, &job);
}
