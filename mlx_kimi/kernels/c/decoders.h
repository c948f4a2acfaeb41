// A small decoder (dequantizer) for each encoding but GGUF's. The matrix products are written once, on top of these.

// Each common encoding has a dedicated decoder, in which the sizes are compile-time constants.
#define EACH_DECODER(X) \
  X(D_F32) X(D_F16) X(D_BF16) X(D_AFFINE4_G128) X(D_AFFINE4) X(D_AFFINE8) X(D_AFFINE) X(D_MXFP4) X(D_VQ3R) X(D_VQ) \
  X(D_MXFP8) X(D_NVFP4)
#define LISTED(decoder) decoder,
enum Decoder { EACH_DECODER(LISTED) };

enum {
  SPAN = 32,          // The smallest number of columns that share a scale.
  CHUNK = 4096,       // The largest number of columns whose scales are converted to floats at once.
  VQ_BLOCK = 64,      // The number of VQ rows whose indices are interleaved.
  MATVEC_ROWS = 128,  // The number of rows in one task of a matrix-vector product.
};

static enum Decoder decoder_of(const MatrixLayout *layout) {
  switch (layout->kind) {
    case F32: return D_F32;
    case F16: return D_F16;
    case BF16: return D_BF16;
    case MXFP4: return D_MXFP4;
    case MXFP8: return D_MXFP8;
    case NVFP4: return D_NVFP4;
    case VQ: return layout->stages == 3 && layout->bits == 8 ? D_VQ3R : D_VQ;
    default: break;
  }
  if (layout->bits == 8) return D_AFFINE8;
  if (layout->bits != 4) return D_AFFINE;
  return layout->group == 128 ? D_AFFINE4_G128 : D_AFFINE4;
}

INLINE int is_vq(enum Decoder d) { return d == D_VQ3R || d == D_VQ; }
INLINE int is_affine(enum Decoder d) { return d >= D_AFFINE4_G128 && d <= D_AFFINE; }
INLINE long span_of(enum Decoder d) { return d == D_AFFINE4_G128 ? 128 : SPAN; }

// Returns the number of bits that one weight takes up in `codes`.
INLINE long bits_of(enum Decoder d, const MatrixLayout *layout) {
  switch (d) {
    case D_F32: return 32;
    case D_F16: case D_BF16: return 16;
    case D_AFFINE8: case D_MXFP8: return 8;
    case D_AFFINE: return layout->bits;
    case D_VQ3R: return 3;
    case D_VQ: return layout->stages * layout->bits / 8;
    default: return 4;
  }
}

// Up to CHUNK columns of one row, ready to decode. Columns count from the start of the chunk.
typedef struct {
  const u8 *codes;
  float scale[CHUNK / SPAN], bias[CHUNK / SPAN];  // NVFP4 has the scale of a span's second half in `bias`.
} Chunk;

// Converts `count` F32, F16 or BF16 numbers to floats, starting with number `first`.
INLINE void to_floats(long kind, const u8 *numbers, long first, long count, float *out) {
  long i = 0;
  for (; i + LANES <= count; i += LANES) {
    const u8 *p = numbers + (first + i) * (kind == F32 ? 4 : 2);
    store(out + i, kind == F32 ? load(p) : kind == F16 ? load_f16(p) : load_bf16(p));
  }
  for (; i < count; i++) out[i] = number_at(kind, numbers, first + i);
}

// Returns the float16 whose value is that of an 8-bit float (E4M3) over 256.
INLINE uint16_t e4m3_as_half(u8 code) { return (code & 128) << 8 | (code & 127) << 7; }

INLINE float e4m3_at(const u8 *p) {
  const uint16_t half = e4m3_as_half(*p);
  return 256 * half_at((const u8 *)&half);
}

INLINE vf load_e4m3(const u8 *p) {
  uint16_t halves[LANES];
  for (int i = 0; i < LANES; i++) halves[i] = e4m3_as_half(p[i]);
  return load_f16((const u8 *)halves) * 256;
}

// Rounds a count of scales up to whole vectors, unless that would read past the end of the matrix.
INLINE long padded(long first, long count, long total) { return MIN(CEIL_DIV(count, LANES) * LANES, total - first); }

// Fills a Chunk for `count` columns of one row, starting at column `col`.
INLINE void open_chunk(enum Decoder d, const MatrixLayout *layout, const Parts *p, long row, long col, long count,
                       Chunk *c) {
  long bits = bits_of(d, layout), at = row * layout->cols + col;
  if (is_vq(d)) {
    c->codes = p->codes + ((row / VQ_BLOCK * (layout->cols / 8) + col / 8) * VQ_BLOCK + row % VQ_BLOCK) * bits;
    c->scale[0] = number_at(F16, p->scales, row);
    return;
  }
  c->codes = p->codes + at * bits / 8;
  if (is_affine(d)) {
    int shift = __builtin_ctzl(layout->group);
    long groups = padded(at >> shift, count >> shift, layout->rows * layout->cols >> shift);
    to_floats(layout->scale_kind, p->scales, at >> shift, groups, c->scale);
    if (p->biases) to_floats(layout->scale_kind, p->biases, at >> shift, groups, c->bias);
    else for (long i = 0; i < groups; i += LANES) store(c->bias + i, load(c->scale + i) * (float)-(1 << (bits - 1)));
  } else if (d == D_NVFP4) {
    const u8 *scales = p->scales + at / 16;
    for (long i = 0; i < count / SPAN; i++)
      c->scale[i] = e4m3_at(scales + 2 * i), c->bias[i] = e4m3_at(scales + 2 * i + 1);
  } else if (d == D_MXFP4 || d == D_MXFP8) {
    long i = 0, groups = padded(at / SPAN, count / SPAN, layout->rows * layout->cols / SPAN);
    for (; i + LANES <= groups; i += LANES) store(c->scale + i, load_powers(p->scales + at / SPAN + i));
    for (; i < groups; i++) c->scale[i] = from_bits((uint32_t)p->scales[at / SPAN + i] << 23);
  }
}

// Returns the codebook vector that one stage contributes to the group of eight columns that contains `col`.
INLINE const float *vq_vector(enum Decoder d, const MatrixLayout *layout, const Parts *p, const Chunk *c, size_t col,
                              long stage) {
  const u8 *index = c->codes + col / 8 * VQ_BLOCK * bits_of(d, layout);
  if (d == D_VQ3R || layout->bits == 8) return p->codebook + stage * 256 * 8 + (size_t)index[stage] * 8;
  return p->codebook + (stage * 64 + ((index[0] | index[1] << 8 | index[2] << 16) >> 6 * stage & 63)) * 8;
}

// Decodes LANES weights, starting at column `start + within`. `start` is a multiple of the decoder's span.
INLINE vf decode(enum Decoder d, const MatrixLayout *layout, const Parts *p, const Chunk *c, size_t start,
                 size_t within) {
  size_t group = d == D_AFFINE4_G128 ? start / 128
                 : is_affine(d)      ? start >> __builtin_ctzl(layout->group)
                                     : start / SPAN;
  const u8 *codes = c->codes + start / 8 * bits_of(d, layout) + within * bits_of(d, layout) / 8;
  switch (d) {
    case D_F32: return load(codes);
    case D_F16: return load_f16(codes);
    case D_BF16: return load_bf16(codes);
    case D_AFFINE4_G128:
    case D_AFFINE4: return load_affine4(codes, c->scale[group], c->bias[group]);
    case D_AFFINE8: return load_u8(codes) * c->scale[group] + c->bias[group];
    case D_AFFINE: return load_codes(c->codes, start + within, layout->bits) * c->scale[group] + c->bias[group];
    case D_MXFP4: return load_mxfp4(codes, c->scale[group]);
    case D_MXFP8: return load_e4m3(codes) * c->scale[group];
    case D_NVFP4: return load_mxfp4(codes, within < 16 ? c->scale[group] : c->bias[group]);
    default: break;
  }
  size_t col = start + within, next = LANES > 8 ? col + 8 : col;
  vf sum = load_vectors(vq_vector(d, layout, p, c, col, 0), vq_vector(d, layout, p, c, next, 0), within);
  for (long stage = 1; stage < (d == D_VQ3R ? 3 : layout->stages); stage++)
    sum += load_vectors(vq_vector(d, layout, p, c, col, stage), vq_vector(d, layout, p, c, next, stage), within);
  return sum * c->scale[0];
}

// Decodes one weight of a row that ends within a span. Only dense and VQ rows can do that.
static float decode_tail(const MatrixLayout *layout, const Parts *p, const Chunk *c, long col) {
  if (layout->kind != VQ) return number_at(layout->kind, c->codes, col);
  float sum = 0;
  for (long stage = 0; stage < layout->stages; stage++) sum += vq_vector(D_VQ, layout, p, c, col, stage)[col % 8];
  return sum * c->scale[0];
}

INLINE void unpack_with(enum Decoder d, const MatrixLayout *layout, const Parts *p, long row, long rows, long col,
                        long count, float *restrict out, long stride) {
  for (long r = 0; r < rows; r++, out += stride) {
    Chunk c;
    open_chunk(d, layout, p, row + r, col, count, &c);
    long start = 0;
    for (; start + span_of(d) <= count; start += span_of(d)) {
      if (!is_vq(d)) __builtin_prefetch(c.codes + (4 * layout->cols + start) * bits_of(d, layout) / 8, 0, 2);
      UNROLL for (long i = 0; i < span_of(d); i += LANES) store(out + start + i, decode(d, layout, p, &c, start, i));
    }
    for (; start < count; start++) out[start] = decode_tail(layout, p, &c, start);
  }
}

// Dequantizes `count` columns, at most CHUNK, of `rows` rows into `out`.
static void unpack_tile(MatrixLayout layout, Parts p, long row, long rows, long col, long count, float *out,
                        long stride) {
  if (layout.kind == GGML) return ggml_unpack(&layout, &p, row, rows, col, count, out, stride);
  switch (decoder_of(&layout)) {
#define UNPACK(d) \
  case d: return unpack_with(d, &layout, &p, row, rows, col, count, out, stride);
    EACH_DECODER(UNPACK)
  }
}
