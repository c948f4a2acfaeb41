// The 4-bit trunk's product with one vector, in integers, for AVX-512 VNNI. It takes half the instructions of
// decoding to floats, which is what lets two cores keep up with memory.
//
// Each 128 inputs become 24-bit integers with one unit, as exact as float32, split into three planes of bytes.

typedef struct {
  Form form;
  Parts parts;
  const __m512i *planes;      // [group][plane, highest first][even or odd columns]
  const float *units, *sums;  // of each group's inputs
  float *y;
} IntegerMatvec;

static void split_inputs(const float *x, __m512i *planes, float *unit, float *sum) {
  __m512 largest = _mm512_set1_ps(1e-30f), total = {0};
  UNROLL for (int i = 0; i < 128; i += LANES) largest = _mm512_range_ps(largest, load(x + i), 11), total += load(x + i);
  *unit = _mm512_reduce_max_ps(largest) / 8e6f, *sum = _mm512_reduce_add_ps(total);
  const __m512i even = _mm512_slli_epi32(lane_numbers(), 1), offset = _mm512_set1_epi32(0x8080);
  UNROLL for (int i = 0; i < 8; i++) {  // 16 even or odd columns
    __m512 inputs = _mm512_permutex2var_ps(load(x + i / 2 * 32), even | _mm512_set1_epi32(i % 2), load(x + i / 2 * 32 + 16));
    __m512i digits = _mm512_add_epi32(_mm512_cvtps_epi32(inputs / *unit), offset) ^ offset;  // each byte is signed
    UNROLL for (int plane = 0; plane < 3; plane++)
      ((__m128i *)(planes + 2 * plane + i % 2))[i / 2] = _mm512_cvtepi32_epi8(_mm512_srli_epi32(digits, 16 - 8 * plane));
  }
}

static void integer_matvec_task(const void *job, long index) {
  const IntegerMatvec m = *(const IntegerMatvec *)job;
  const long end = MIN((index + 1) * MATVEC_ROWS, m.form.rows);
  const __m512i nibble = _mm512_set1_epi8(15);
  for (long row = index * MATVEC_ROWS; row < end; row += 4) {
    vf sums[4] = {0};
    const u8 *ahead = m.parts.codes + (row + 4) * m.form.cols / 2;
    for (long first = 0; first < m.form.cols / 128; first += CHUNK / 128) {
      long groups = MIN(CHUNK / 128, m.form.cols / 128 - first);
      Chunk c[4];
      UNROLL for (int r = 0; r < 4; r++) {
        open_chunk(D_AFFINE4_WIDE, &m.form, &m.parts, MIN(row + r, end - 1), 128 * first, 128 * groups, &c[r]);
        for (long g = 0; g < groups; g += LANES) {
          __mmask16 real = (1 << MIN(LANES, groups - g)) - 1;
          sums[r] += _mm512_maskz_mul_ps(real, load(c[r].bias + g), _mm512_maskz_loadu_ps(real, m.sums + first + g));
          store(c[r].scale + g, _mm512_maskz_mul_ps(real, load(c[r].scale + g), _mm512_maskz_loadu_ps(real, m.units + first + g)));
        }
      }
      for (long g = 0; g < groups; g++, ahead += 256) {
        const __m512i *x = m.planes + 6 * (first + g);
        UNROLL for (int r = 0; r < 4; r++) {
          __builtin_prefetch(ahead + 64 * r, 0, 2);
          __m512i codes = _mm512_loadu_si512(c[r].codes + 64 * g), product = {0};
          __asm__("" : "+v"(codes));  // or it is loaded twice, across cache lines
          __m512i even = codes & nibble, odd = _mm512_srli_epi32(codes, 4) & nibble;
          UNROLL for (int plane = 0; plane < 3; plane++) {
            if (plane) product = _mm512_slli_epi32(product, 8);
            product = _mm512_dpbusd_epi32(_mm512_dpbusd_epi32(product, even, x[2 * plane]), odd, x[2 * plane + 1]);
          }
          sums[r] += _mm512_cvtepi32_ps(product) * c[r].scale[g];
        }
      }
    }
    float4 four = sum_each(sums[0], sums[1], sums[2], sums[3]);
    for (int r = 0; r < MIN(4, end - row); r++) m.y[row + r] = four[r];
  }
}

static void integer_matvec(const Form *f, const Parts *parts, const float *x, float *y) {
  long groups = f->cols / 128;
  __m512i planes[6 * groups];
  float units[groups], sums[groups];
  for (long g = 0; g < groups; g++) split_inputs(x + 128 * g, planes + 6 * g, units + g, sums + g);
  IntegerMatvec job = {*f, *parts, planes, units, sums, y};
  parallel_for(CEIL_DIV(f->rows, MATVEC_ROWS), integer_matvec_task, &job);
}
