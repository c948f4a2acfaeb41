// Products of VQ3R matrices with one vector, by look-up table, for AVX-512 VBMI.
//
// A position is a group of eight columns. For each position, a table holds the input's dot products with all 768
// codebook entries, so a row's product is a sum of look-ups. The table's values are 24-bit integers, as exact as
// float32, stored as three planes of bytes: two byte permutes then look up 64 rows. Matrices that share an input vector
// and a codebook share the table.

enum {
  PLANES = 3,
  TABLE_POSITIONS = 8,   // The positions in one table, which has one scale and stays in the first-level cache.
  RANGE_POSITIONS = 64,  // The positions in one task.
  BLOCKS_AHEAD = 4,      // How many blocks of rows the prefetching runs ahead.
  ENTRIES = 3 * 256,
};

typedef struct {
  MatrixLayout layout;
  const Parts *parts;
  const long *runs;  // The first matrix of each run of matrices that share a table.
  long ranges, count, padded_rows;
  const float *x;
  long x_stride;
  float *partial;  // [range][matrix][padded row]
  float *y;
} Lookups;

// Transposes the codebook to [8][ENTRIES], and returns the length of its longest vector.
static float transpose_codebook(const float *codebook, float *transposed) {
  __m512 longest = {0};
  for (int e = 0; e < ENTRIES; e += LANES) {
    __m512 squares = {0};
    UNROLL for (int d = 0; d < 8; d++) {
      __m512 column = _mm512_i32gather_ps(_mm512_slli_epi32(lane_numbers(), 3), codebook + e * 8 + d, 4);
      store(transposed + d * ENTRIES + e, column);
      squares += column * column;
    }
    longest = _mm512_max_ps(longest, squares);
  }
  return sqrtf(_mm512_reduce_max_ps(longest));
}

// Fills table[position][stage][plane][256], and returns the table's scale: the value of the integer 1.
static float fill_table(const float *transposed, float longest, const float *x, long positions, u8 *table) {
  // No value exceeds |x| · |vector|. Scaled below 2^22 and added to 1.5 · 2^23, a value becomes the float's low bits.
  float squares = 0, total = 0, scaled[TABLE_POSITIONS * 8];
  for (long v = 0; v < positions; v++) {
    float squared_length = dot(x + 8 * v, x + 8 * v, 8);
    squares = squared_length > squares ? squared_length : squares;
    total += squared_length;
  }
  float unit = (sqrtf(squares) * longest + 1e-30f) * (1.001f / 0x1p22f);
  for (long i = 0; i < 8 * positions; i++) scaled[i] = x[i] / unit;

  u8 pick[2][64] ALIGNED;  // Permutes that take, from two vectors of floats, bytes 0 and 1 of each float, and byte 2.
  for (int i = 0; i < 64; i++) pick[0][i] = i % 32 * 4 + i / 32, pick[1][i] = i % 32 * 4 + 2;
  for (int e = 0; e < ENTRIES; e += 32) {
    vf book[8][2];
    UNROLL for (int d = 0; d < 8; d++)
      UNROLL for (int h = 0; h < 2; h++) book[d][h] = load(transposed + d * ENTRIES + e + 16 * h);
    for (long v = 0; v < positions; v++) {
      vf sums[2];
      UNROLL for (int h = 0; h < 2; h++) {
        sums[h] = book[0][h] * scaled[8 * v];
        UNROLL for (int d = 1; d < 8; d++) sums[h] += book[d][h] * scaled[8 * v + d];
        sums[h] += 0x1.8p23f;
      }
      __m512i low = _mm512_permutex2var_epi8((__m512i)sums[0], _mm512_load_si512(pick[0]), (__m512i)sums[1]);
      __m512i high = _mm512_permutex2var_epi8((__m512i)sums[0], _mm512_load_si512(pick[1]), (__m512i)sums[1]);
      __m256i *out = (__m256i *)(table + (v * 3 + e / 256) * PLANES * 256 + e % 256);
      out[0] = _mm512_castsi512_si256(low);
      out[8] = _mm512_extracti64x4_epi64(low, 1);
      out[16] = _mm512_castsi512_si256(high);
    }
  }
  return unit + 0 * total;  // The second term carries a NaN in x through to the result.
}

// Adds one table's look-ups to 64 rows of y. `ahead` points at the codes to prefetch for a later call.
INLINE void look_up(const u8 *codes, const u8 *ahead, const u8 *table, long positions, float unit,
                    const __m512i order[3], float *y) {
  const __mmask64 thirds[3] = {0x9249249249249249, 0x2492492492492492, 0x4924924924924924};
  __m512i both[PLANES] = {0}, odd[PLANES] = {0};  // 16-bit sums of byte pairs, and of the pairs' high bytes.
  for (long v = 0; v < positions; v++, codes += 192, ahead += 192) {
    UNROLL for (int line = 0; line < 3; line++) __builtin_prefetch(ahead + 64 * line, 0, 2);
    __m512i a = _mm512_loadu_si512(codes), b = _mm512_loadu_si512(codes + 64), c = _mm512_loadu_si512(codes + 128);
    __asm__("" : "+v"(a), "+v"(b), "+v"(c));  // Without this, each is loaded three times, across cache lines.
    UNROLL for (int stage = 0; stage < 3; stage++) {
      // A stage's 64 indices lie at different places in the three vectors, so one blend collects them.
      __m512i mixed = _mm512_mask_blend_epi8(thirds[(stage + 2) % 3], a, b);
      mixed = _mm512_mask_blend_epi8(thirds[(stage + 1) % 3], mixed, c);
      __m512i index = _mm512_permutexvar_epi8(order[stage], mixed);
      __mmask64 upper = _mm512_movepi8_mask(index), lower = _knot_mask64(upper);
      UNROLL for (int plane = 0; plane < PLANES; plane++) {
        const __m512i *t = (const __m512i *)(table + ((v * 3 + stage) * PLANES + plane) * 256);
        __m512i found = _mm512_mask2_permutex2var_epi8(t[0], index, lower, t[1]);
        found = _mm512_mask2_permutex2var_epi8(t[2], found, upper, t[3]);
        both[plane] = _mm512_add_epi16(both[plane], found);
        odd[plane] = _mm512_add_epi16(odd[plane], _mm512_srli_epi16(found, 8));
      }
    }
  }
  __builtin_prefetch(ahead - 1, 0, 2);  // An expert's codes do not start on a cache line.
  UNROLL for (int quarter = 0; quarter < 4; quarter++) {
    __m512i sum = _mm512_set1_epi32(-3 * positions * (1 << 22));
    UNROLL for (int plane = 0; plane < PLANES; plane++) {
      __m512i rows = quarter % 2 ? odd[plane] : _mm512_sub_epi16(both[plane], _mm512_slli_epi16(odd[plane], 8));
      rows = quarter / 2 ? _mm512_srli_epi32(rows, 16) : _mm512_and_si512(rows, _mm512_set1_epi32(0xffff));
      sum = _mm512_add_epi32(sum, _mm512_slli_epi32(rows, 8 * plane));
    }
    *(vf *)(y + 16 * quarter) += _mm512_cvtepi32_ps(sum) * unit;
  }
}

static void lookup_task(const void *job, long index) {
  const Lookups *l = job;
  long range = index % l->ranges, first = l->runs[index / l->ranges], end = l->runs[index / l->ranges + 1];
  long positions = l->layout.cols / 8, blocks = l->padded_rows / VQ_BLOCK;
  long stop = MIN((range + 1) * RANGE_POSITIONS, positions);
  float *transposed = scratch(), *partial = l->partial + range * l->count * l->padded_rows;
  u8 *table = (u8 *)(transposed + 8 * ENTRIES), order[3][64] ALIGNED;
  for (int stage = 0; stage < 3; stage++)  // Byte k of 32-bit lane i is row 16 k + i.
    for (int i = 0; i < 64; i++) order[stage][i] = (3 * (i % 4 * 16 + i / 4) + stage) % 64;
  float longest = transpose_codebook(l->parts[first].codebook, transposed);
  memset(partial + first * l->padded_rows, 0, 4 * (end - first) * l->padded_rows);
  for (long v = range * RANGE_POSITIONS; v < stop; v += TABLE_POSITIONS) {
    long count = MIN(TABLE_POSITIONS, stop - v);
    float unit = fill_table(transposed, longest, l->x + first * l->x_stride + 8 * v, count, table);
    for (long m = first; m < end; m++) {
      const u8 *codes = l->parts[m].codes + v * 192;
      const u8 *next = m + 1 < end ? l->parts[m + 1].codes + v * 192 : l->parts[first].codes + (v + count) * 192;
      for (long b = 0; b < blocks; b++) {
        long later = b + BLOCKS_AHEAD;
        const u8 *ahead = later < blocks ? codes + later * positions * 192 : next + (later - blocks) * positions * 192;
        look_up(codes + b * positions * 192, ahead, table, count, unit, (const __m512i *)order,
                partial + m * l->padded_rows + b * VQ_BLOCK);
      }
    }
  }
}

static void sum_ranges_task(const void *job, long m) {
  const Lookups l = *(const Lookups *)job;
  float *sums = l.partial + m * l.padded_rows, *restrict y = l.y + m * l.layout.rows;
  for (long range = 1; range < l.ranges; range++)
    for (long r = 0; r < l.padded_rows; r += LANES)
      *(vf *)(sums + r) += load(sums + range * l.count * l.padded_rows + r);
  to_floats(F16, l.parts[m].scales, 0, l.layout.rows, y);
  for (long r = 0; r < l.layout.rows; r++) y[r] *= sums[r];
}

// Computes `matvecs` by table. Returns 0, having done nothing, if there is no memory for the partial sums.
static int vq_matvecs(const MatrixLayout *layout, const Parts *parts, long count, const float *x, long x_stride,
                      float *y) {
  long runs[count + 1], run_count = 0;
  for (long m = 0; m < count; m++)
    if (m == 0 || x_stride || parts[m].codebook != parts[m - 1].codebook) runs[run_count++] = m;
  runs[run_count] = count;
  long ranges = CEIL_DIV(layout->cols / 8, RANGE_POSITIONS), padded_rows = CEIL_DIV(layout->rows, VQ_BLOCK) * VQ_BLOCK;
  float *partial = aligned_alloc(64, 4 * ranges * count * padded_rows);
  if (!partial) return 0;
  Lookups job = {*layout, parts, runs, ranges, count, padded_rows, x, x_stride, partial, y};
  parallel_for(run_count * ranges, lookup_task, &job);
  parallel_for(count, sum_ranges_task, &job);
  free(partial);
  return 1;
}
