// One small decoder for each encoding. Every product is written over these.

// The common forms have a decoder of their own, whose sizes the compiler knows.
#define EACH_DECODER(X) \
  X(D_F32) X(D_F16) X(D_BF16) X(D_AFFINE4_WIDE) X(D_AFFINE4) X(D_AFFINE8) X(D_AFFINE) X(D_MXFP4) X(D_VQ3R) X(D_VQ)
#define LISTED(decoder) decoder,
enum Decoder { EACH_DECODER(LISTED) };

enum {
  SPAN = 32,     // the fewest columns that share a scale
  CHUNK = 4096,  // the most whose scales are widened at once
  VQ_BLOCK = 64,
  MATVEC_ROWS = 128,  // of one task
};

static enum Decoder decoder_of(const Form *f) {
  switch (f->kind) {
    case F32: return D_F32;
    case F16: return D_F16;
    case BF16: return D_BF16;
    case MXFP4: return D_MXFP4;
    case VQ: return f->stages == 3 && f->bits == 8 ? D_VQ3R : D_VQ;
    default: return f->bits == 8 ? D_AFFINE8 : f->bits != 4 ? D_AFFINE : f->group == 128 ? D_AFFINE4_WIDE : D_AFFINE4;
  }
}

INLINE int is_vq(enum Decoder d) { return d == D_VQ3R || d == D_VQ; }
INLINE int is_affine(enum Decoder d) { return d >= D_AFFINE4_WIDE && d <= D_AFFINE; }
INLINE long span_of(enum Decoder d) { return d == D_AFFINE4_WIDE ? 128 : SPAN; }

// Bits of `codes` for each weight.
INLINE long bits_of(enum Decoder d, const Form *f) {
  switch (d) {
    case D_F32: return 32;
    case D_F16: case D_BF16: return 16;
    case D_AFFINE8: return 8;
    case D_AFFINE: return f->bits;
    case D_VQ3R: return 3;
    case D_VQ: return f->stages * f->bits / 8;
    default: return 4;
  }
}

// Up to CHUNK columns of one row, ready to decode. Columns count from the start of the chunk.
typedef struct {
  const u8 *codes;
  float scale[CHUNK / SPAN], bias[CHUNK / SPAN];
} Chunk;

INLINE void widen(long kind, const u8 *numbers, long first, long count, float *out) {
  long i = 0;
  for (; i + LANES <= count; i += LANES) {
    const u8 *p = numbers + (first + i) * (kind == F32 ? 4 : 2);
    store(out + i, kind == F32 ? load(p) : kind == F16 ? load_f16(p) : load_bf16(p));
  }
  for (; i < count; i++) out[i] = number_at(kind, numbers, first + i);
}

// Widens a whole vector of scales even where fewer are needed, unless that would pass the end of the matrix.
INLINE long padded(long first, long count, long total) { return MIN(CEIL_DIV(count, LANES) * LANES, total - first); }

INLINE void open_chunk(enum Decoder d, const Form *f, const Parts *p, long row, long col, long count, Chunk *c) {
  long bits = bits_of(d, f), at = row * f->cols + col;
  if (is_vq(d)) {
    c->codes = p->codes + ((row / VQ_BLOCK * (f->cols / 8) + col / 8) * VQ_BLOCK + row % VQ_BLOCK) * bits;
    c->scale[0] = number_at(F16, p->scales, row);
    return;
  }
  c->codes = p->codes + at * bits / 8;
  if (is_affine(d)) {
    int shift = __builtin_ctzl(f->group);
    long groups = padded(at >> shift, count >> shift, f->rows * f->cols >> shift);
    widen(f->scale_kind, p->scales, at >> shift, groups, c->scale);
    if (p->biases) widen(f->scale_kind, p->biases, at >> shift, groups, c->bias);
    else for (long i = 0; i < groups; i += LANES) store(c->bias + i, load(c->scale + i) * (float)-(1 << (bits - 1)));
  } else if (d == D_MXFP4) {
    long i = 0, groups = padded(at / SPAN, count / SPAN, f->rows * f->cols / SPAN);
    for (; i + LANES <= groups; i += LANES) store(c->scale + i, load_powers(p->scales + at / SPAN + i));
    for (; i < groups; i++) c->scale[i] = from_bits((uint32_t)p->scales[at / SPAN + i] << 23);
  }
}

// The codebook vector that one stage gives to the eight columns around `col`.
INLINE const float *vq_vector(enum Decoder d, const Form *f, const Parts *p, const Chunk *c, size_t col, long stage) {
  const u8 *index = c->codes + col / 8 * VQ_BLOCK * bits_of(d, f);
  if (d == D_VQ3R || f->bits == 8) return p->codebook + stage * 256 * 8 + (size_t)index[stage] * 8;
  return p->codebook + (stage * 64 + ((index[0] | index[1] << 8 | index[2] << 16) >> 6 * stage & 63)) * 8;
}

// LANES weights, from column `start + within`. `start` is a multiple of the decoder's span.
INLINE vf decode(enum Decoder d, const Form *f, const Parts *p, const Chunk *c, size_t start, size_t within) {
  size_t group = d == D_AFFINE4_WIDE ? start / 128 : d == D_MXFP4 ? start / SPAN : start >> __builtin_ctzl(f->group);
  const u8 *codes = c->codes + start / 8 * bits_of(d, f) + within * bits_of(d, f) / 8;
  switch (d) {
    case D_F32: return load(codes);
    case D_F16: return load_f16(codes);
    case D_BF16: return load_bf16(codes);
    case D_AFFINE4_WIDE:
    case D_AFFINE4: return load_affine4(codes, c->scale[group], c->bias[group]);
    case D_AFFINE8: return load_u8(codes) * c->scale[group] + c->bias[group];
    case D_AFFINE: return load_codes(c->codes, start + within, f->bits) * c->scale[group] + c->bias[group];
    case D_MXFP4: return load_mxfp4(codes, c->scale[group]);
    default: break;
  }
  size_t col = start + within, next = LANES > 8 ? col + 8 : col;
  vf sum = load_vectors(vq_vector(d, f, p, c, col, 0), vq_vector(d, f, p, c, next, 0), within);
  for (long stage = 1; stage < (d == D_VQ3R ? 3 : f->stages); stage++)
    sum += load_vectors(vq_vector(d, f, p, c, col, stage), vq_vector(d, f, p, c, next, stage), within);
  return sum * c->scale[0];
}

// One weight. Only dense and VQ rows can end within a span.
static float decode_tail(const Form *f, const Parts *p, const Chunk *c, long col) {
  if (f->kind != VQ) return number_at(f->kind, c->codes, col);
  float sum = 0;
  for (long stage = 0; stage < f->stages; stage++) sum += vq_vector(D_VQ, f, p, c, col, stage)[col % 8];
  return sum * c->scale[0];
}

INLINE void unpack_with(enum Decoder d, const Form *f, const Parts *p, long row, long rows, long col, long count,
                        float *restrict out, long stride) {
  for (long r = 0; r < rows; r++, out += stride) {
    Chunk c;
    open_chunk(d, f, p, row + r, col, count, &c);
    long start = 0;
    for (; start + span_of(d) <= count; start += span_of(d)) {
      if (!is_vq(d)) __builtin_prefetch(c.codes + (4 * f->cols + start) * bits_of(d, f) / 8, 0, 2);
      UNROLL for (long i = 0; i < span_of(d); i += LANES) store(out + start + i, decode(d, f, p, &c, start, i));
    }
    for (; start < count; start++) out[start] = decode_tail(f, p, &c, start);
  }
}

// Decodes `count` columns, at most CHUNK, of some rows.
static void unpack_tile(Form f, Parts p, long row, long rows, long col, long count, float *out, long stride) {
  if (f.kind == GGML) return ggml_unpack(&f, &p, row, rows, col, count, out, stride);
  switch (decoder_of(&f)) {
#define UNPACK(d) \
  case d: return unpack_with(d, &f, &p, row, rows, col, count, out, stride);
    EACH_DECODER(UNPACK)
  }
}
