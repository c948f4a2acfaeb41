// The 4-bit trunk's product with one vector, in integers. It takes half the instructions of decoding to floats,
// which is what lets two cores keep up with memory.
//
// Each 128 inputs become 24-bit integers with one unit, as exact as float32, split into three planes of bytes.

typedef struct {
  Form form;
  Parts parts;
  const Planes *planes;
  const float *units, *sums;  // of each group's inputs, then a vector of zeros
  float *y;
} IntegerMatvec;

// Returns the unit. 8e6 times sixteen codes of 15 still fits in 31 bits.
static float split_inputs(const float *restrict x, Planes *restrict planes) {
  uint32_t largest = to_bits(1e-30f), digits[128];
  for (int i = 0; i < 128; i++) largest = (to_bits(x[i]) & 0x7fffffff) > largest ? to_bits(x[i]) & 0x7fffffff : largest;
  float unit = from_bits(largest) / 8e6f;
  for (int i = 0; i < 128; i++) digits[i] = ((int32_t)rintf(x[i] / unit) + 0x8080) ^ 0x8080;  // each byte is signed
  UNROLL for (int plane = 0; plane < 3; plane++)
    for (int i = 0; i < 64; i++) {
      planes->even_and_odd[plane][0][i] = digits[2 * i] >> (16 - 8 * plane);
      planes->even_and_odd[plane][1][i] = digits[2 * i + 1] >> (16 - 8 * plane);
    }
  return unit;
}

static void integer_matvec_task(const void *job, long index) {
  const IntegerMatvec m = *(const IntegerMatvec *)job;
  const long end = MIN((index + 1) * MATVEC_ROWS, m.form.rows);
  Chunk c[4] = {0};  // whatever lies past a row's last scale is finite, and meets a zero
  for (long row = index * MATVEC_ROWS; row < end; row += 4) {
    vf sums[4] = {0};
    const u8 *ahead = m.parts.codes + (row + 4) * m.form.cols / 2;
    for (long first = 0; first < m.form.cols / 128; first += CHUNK / 128) {
      long groups = MIN(CHUNK / 128, m.form.cols / 128 - first);
      UNROLL for (int r = 0; r < 4; r++) {
        open_chunk(D_AFFINE4_WIDE, &m.form, &m.parts, MIN(row + r, end - 1), 128 * first, 128 * groups, &c[r]);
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

static void integer_matvec(const Form *f, const Parts *parts, const float *x, float *y) {
  long groups = f->cols / 128;
  Planes planes[groups];
  float units[groups + LANES], sums[groups + LANES];
  for (long g = 0; g < groups; g++) {
    vf sum = {0};
    for (int i = 0; i < 128; i += LANES) sum += load(x + 128 * g + i);
    units[g] = split_inputs(x + 128 * g, planes + g), sums[g] = sum_each(sum, sum, sum, sum)[0];
  }
  store(units + groups, (vf){0}), store(sums + groups, (vf){0});
  IntegerMatvec job = {*f, *parts, planes, units, sums, y};
  parallel_for(CEIL_DIV(f->rows, MATVEC_ROWS), integer_matvec_task, &job);
}
