// Products of GGUF matrices with one vector each, in integer arithmetic. This takes half the instructions of decoding
// to floats.
//
// Each block of 256 inputs becomes integers with one scale (its "unit"), split into planes of signed bytes. Three
// planes are as exact as float32. Two are as exact as 16-bit activations, and are used if `input_bits` is 16.

// One block of 256 inputs, as integers.
typedef struct {
  __m256i planes[8][3];  // The planes of each 32 inputs, the most significant first.
  __m256 sums[2];        // The sum of each 16 inputs.
  __m256 pair_sums;      // The sum of each 32 inputs.
  float unit;
} Digits;

typedef struct {
  MatrixLayout layout;
  const Parts *parts;
  const Digits *x;
  long x_stride;
  float *y;
} GgmlMatvecs;

// A step multiplies four octets (runs of eight weights). Q2_K and Q4_K are multiplied transposed: the four octets have
// different scales, and the next steps' octets have the same four. So several steps' products can be added in 16 bits
// before they are scaled. This returns the number of such steps.
INLINE int steps_per_scale(enum Ggml type) { return type == Q2_K ? 2 : type == Q4_K ? 4 : 1; }

// Returns the index, among a block's 32 octets, of octet `o` of step `s`.
INLINE int octet_at(enum Ggml type, int s, int o) {
  if (type == Q2_K) return o % 2 * 16 + s / 2 * 4 + o / 2 * 2 + s % 2;
  if (type == Q4_K) return o % 2 * 16 + o / 2 * 8 + s;
  return 4 * s + o;
}

INLINE __m256i transposed_codes(enum Ggml type, const u8 *b, int s) {
  const int run = steps_per_scale(type), next = run / 2;  // A code has `run` bits.
  const __m128i *at = (const __m128i *)(b + 16) + s % run / 2;
  const __m256i first = type == Q2_K ? _mm256_loadu_si256((const __m256i *)at) : _mm256_loadu2_m128i(at + next, at);
  const __m256i second =
      type == Q2_K ? _mm256_loadu_si256((const __m256i *)at + 1) : _mm256_loadu2_m128i(at + 3 * next, at + 2 * next);
  const __m256i both = s % 2 ? _mm256_unpackhi_epi64(first, second) : _mm256_unpacklo_epi64(first, second);
  return _mm256_srli_epi16(both, s / run * run) & _mm256_set1_epi8((1 << run) - 1);
}

// Returns a byte of signs for each octet. IQ2_XXS stores seven signs per octet, and the eighth is their parity.
INLINE __m256i all_signs(const u8 *b) {
  const __m256 first = _mm256_loadu_ps((const float *)(b + 2)), second = _mm256_loadu_ps((const float *)(b + 34));
  const __m256i words = _mm256_permute4x64_epi64((__m256i)_mm256_shuffle_ps(first, second, 0xdd), 0xd8);
  __m256i signs = {0};
  UNROLL for (int o = 0; o < 4; o++) signs |= _mm256_slli_epi32(words, o) & _mm256_set1_epi32(127 << 8 * o);
  const bytes32 folded = (bytes32)(signs ^ _mm256_srli_epi16(signs, 4)) & 15;
  return signs | (__m256i)shuffled((bytes16){0, 1, 1, 0, 1, 0, 0, 1, 1, 0, 0, 1, 0, 1, 1, 0} << 7, folded);
}

INLINE __m256i signed_grid(const u8 *b, int s, const uint64_t *table, const int32_t *signs) {
  const __m256i spread = _mm256_shuffle_epi8(_mm256_set1_epi32(signs[s]), (__m256i)EACH_OCTET(0x0101010101010101 * o));
  __m256i rows[4], bit = _mm256_set1_epi64x(0x8040201008040201);
  UNROLL for (int o = 0; o < 4; o++) rows[o] = _mm256_set1_epi64x(table[SIGN_ROWS + b[2 + 8 * s + o]]);
  rows[0] = _mm256_blend_epi32(_mm256_blend_epi32(rows[0], rows[1], 0x0c), _mm256_blend_epi32(rows[2], rows[3], 0xc0),
                               0xf0);
  return (__m256i)with_signs((bytes32)rows[0], (bytes32)_mm256_cmpeq_epi8(spread & bit, bit));
}

// Quantizes 256 inputs into `planes` planes, in the order in which `type` multiplies them.
INLINE void to_digits(enum Ggml type, const int planes, const float *x, Digits *out) {
  __m256 largest = _mm256_set1_ps(1e-30f), bad = {0};
  for (int i = 0; i < 256; i += 8) {
    __m256 v = _mm256_loadu_ps(x + i);
    largest = _mm256_max_ps(largest, _mm256_andnot_ps(_mm256_set1_ps(-0.f), v)), bad += v * 0;
  }
  float top = 0;
  for (int i = 0; i < 8; i++) top = (largest[i] > top ? largest[i] : top), out->unit = i ? out->unit + bad[i] : bad[i];
  const float max_integer = planes == 3 ? 8e6f : 32e3f, inverse = max_integer / top;
  out->unit += top / max_integer;  // The unit becomes NaN if any input is not finite.
  for (int s = 0; s < 8; s++) {
    __m256i whole[4], bias = _mm256_set1_epi32(planes == 3 ? 0x8080 : 0x80);
    UNROLL for (int i = 0; i < 4; i++) whole[i] = _mm256_cvtps_epi32(_mm256_loadu_ps(x + 32 * s + 8 * i) * inverse);
    // The sums are of the rounded inputs, so that a code's zero point cancels exactly.
    __m256i halves = _mm256_hadd_epi32(_mm256_add_epi32(whole[0], whole[1]), _mm256_add_epi32(whole[2], whole[3]));
    halves = _mm256_hadd_epi32(halves, halves);
    __m128i two = _mm_add_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
    int32_t low = _mm_cvtsi128_si32(two), high = _mm_extract_epi32(two, 1);
    ((float *)out->sums)[2 * s] = low;
    ((float *)out->sums)[2 * s + 1] = high;
    ((float *)&out->pair_sums)[s] = low + high;
    UNROLL for (int i = 0; i < 4; i++)
      whole[i] = _mm256_cvtps_epi32(_mm256_loadu_ps(x + 8 * octet_at(type, s, i)) * inverse);
    UNROLL for (int p = 0; p < planes; p++) {
      __m256i digits[4];
      UNROLL for (int i = 0; i < 4; i++)
        digits[i] =
            _mm256_srli_epi32(_mm256_add_epi32(whole[i], bias) ^ bias, 8 * (planes - 1 - p)) & _mm256_set1_epi32(255);
      __m256i packed = _mm256_packus_epi16(_mm256_packus_epi32(digits[0], digits[1]),
                                           _mm256_packus_epi32(digits[2], digits[3]));
      out->planes[s][p] = _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    }
  }
}

INLINE __m256 as_floats(bytes16 signed_bytes, int from) {
  const __m128i bytes = (__m128i)signed_bytes;
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(from ? _mm_srli_si128(bytes, 8) : bytes));
}

// Returns partial dot products for one block of 256 weights, whose scales are small whole numbers.
INLINE __m256 block_products(enum Ggml type, const int planes, const u8 *b, const uint64_t *table, const Digits *x) {
  const BlockScales factors = scales_of(type, b);
  const __m256i scales = _mm256_broadcastsi128_si256((__m128i)factors.scale);
  int32_t signs[8];
  if (type == IQ2_XXS) {
    _mm256_storeu_si256((__m256i *)signs, all_signs(b));
    __asm__("" : "+m"(signs));  // A broadcast from memory is cheaper than one from a register.
  }
  const int run = steps_per_scale(type);
  __m256i sums[3] = {0}, unscaled[3];
  UNROLL for (int s = 0; s < 8; s++) {
    const __m256i codes = run > 1           ? transposed_codes(type, b, s)
                          : type == IQ2_XXS ? signed_grid(b, s, table, signs)
                                            : (__m256i)codes_of(type, b, s, table);
    const __m256i pick = (__m256i)EACH_OCTET(0x0001000100010001ull * (0x8000 + octet_at(type, s, o) / 2));
    const __m256i scale = _mm256_shuffle_epi8(scales, pick);
    UNROLL for (int p = 0; p < planes; p++) {
      const __m256i products = _mm256_maddubs_epi16(codes, x->planes[s][p]);
      unscaled[p] = s % run ? _mm256_add_epi16(unscaled[p], products) : products;
      if (s % run < run - 1) continue;
      sums[p] = _mm256_add_epi32(sums[p], _mm256_madd_epi16(unscaled[p], scale));
      __asm__("" : "+x"(sums[p]));  // Without this, the compiler reorders the sums and spills them.
    }
  }
  __m256 total = _mm256_cvtepi32_ps(sums[0]);
  UNROLL for (int p = 1; p < planes; p++) total = total * 256 + _mm256_cvtepi32_ps(sums[p]);
  return total * factors.d -
         (as_floats(factors.min, 0) * x->sums[0] + as_floats(factors.min, 8) * x->sums[1]) * factors.dmin;
}

// Returns partial dot products for eight MXFP4 blocks. Their codes are so small that two planes' sums can be joined at
// once.
INLINE __m256 mxfp4_products(const int planes, const u8 *b, const Digits *x) {
  __m256 total = {0};
  uint64_t exponents = 0;
  UNROLL for (int s = 0; s < 8; s++) exponents |= (uint64_t)b[17 * s] << 8 * s;
  const __m256 powers = (__m256)_mm256_slli_epi32(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(exponents)), 23);
  UNROLL for (int s = 0; s < 8; s++, b += 17) {
    const __m256i codes = (__m256i)codes_of(GGML_MXFP4, b, 0, NULL);
    __m256i sum = {0};
    UNROLL for (int p = 0; p < planes; p++) {
      __m256i products = _mm256_madd_epi16(_mm256_maddubs_epi16(codes, x->planes[s][p]),
                                           _mm256_set1_epi16(p ? 1 : 256));
      sum = _mm256_add_epi32(p == 2 ? _mm256_slli_epi32(sum, 8) : sum, products);
    }
    total += _mm256_cvtepi32_ps(sum) * _mm256_permutevar8x32_ps(powers, _mm256_set1_epi32(s));
  }
  return total * 0.5f - powers * x->pair_sums * 6;
}

INLINE void integer_rows(enum Ggml type, int size, const int planes, const GgmlMatvecs *m, long index) {
  const long tasks = CEIL_DIV(m->layout.rows, MATVEC_ROWS), which = index / tasks, first = index % tasks * MATVEC_ROWS;
  const long blocks = m->layout.cols / 256, end = MIN(first + MATVEC_ROWS, m->layout.rows);
  const u8 *b = m->parts[which].codes + first * blocks * size;
  for (long row = first; row < end; row++) {
    __m256 sum = {0};
    for (const Digits *x = m->x + which * m->x_stride, *last = x + blocks; x < last; x++, b += size) {
      UNROLL for (int line = 0; line < size; line += 64) __builtin_prefetch(b + 1536 + line);
      sum += (type == GGML_MXFP4 ? mxfp4_products(planes, b, x) : block_products(type, planes, b, m->layout.table, x)) *
             x->unit;
    }
    __m128 four = _mm256_castps256_ps128(sum) + _mm256_extractf128_ps(sum, 1);
    m->y[which * m->layout.rows + row] = (four[0] + four[1]) + (four[2] + four[3]);
  }
}

// The integer kernel is for encodings whose scales are never negative and whose codes cannot overflow the 16-bit sum of
// two products.
INLINE int has_integer_kernel(long type) {
  return type == Q2_K || type == Q4_K || type == Q5_K || type == IQ2_XXS || type == IQ2_XS || type == IQ3_XXS ||
         type == IQ1_S || type == IQ1_M || type == GGML_MXFP4;
}

static void ggml_integer_task(const void *job, long index) {
  const GgmlMatvecs *m = job;
  switch (m->layout.type) {
#define INTEGER_ROWS(type, id, block, size)                                              \
  case type:                                                                             \
    if (!has_integer_kernel(type)) break;                                                \
    if (m->layout.input_bits == 16) integer_rows(type, 256 / block * size, 2, m, index); \
    else integer_rows(type, 256 / block * size, 3, m, index);                            \
    break;
    EACH_GGML(INTEGER_ROWS)
  }
}

// Computes `matvecs` in integers. Returns 0, having done nothing, if the matrix is unsupported or memory is short.
static int ggml_integer_matvecs(const MatrixLayout *layout, const Parts *parts, long count, const float *x,
                                long x_stride, float *y) {
  if (layout->cols % 256 || !has_integer_kernel(layout->type)) return 0;
  const long blocks = layout->cols / 256, vectors = x_stride ? count : 1;
  Digits *digits = aligned_alloc(32, vectors * blocks * sizeof(Digits));
  if (!digits) return 0;
  for (long i = 0; i < vectors * blocks; i++) {
    const float *inputs = x + i / blocks * x_stride + i % blocks * 256;
    if (layout->input_bits == 16) to_digits(layout->type, 2, inputs, digits + i);
    else to_digits(layout->type, 3, inputs, digits + i);
  }
  GgmlMatvecs job = {*layout, parts, digits, x_stride ? blocks : 0, y};
  parallel_for(count * CEIL_DIV(layout->rows, MATVEC_ROWS), ggml_integer_task, &job);
  free(digits);
  return 1;
}
