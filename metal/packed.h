// The interface and the helpers that all decoders of packed matrices (decode_*.h) share.
//
// A decoder reads one block of a row: RUNS runs of eight neighbouring columns, with SCALES scales between them.
//
//   weight i = codes[i] · UNIT / 2^code_shift(i) · scales[s] + offsets[s]        s = i SCALES / (8 RUNS)
//
// Shifts and integer conversions run at a quarter of the speed of masks and products, so a code is never converted:
// it is masked where it lies and read as a half. A half whose bits are below 2048 is that integer times 2^-24.
//
// A decoder defines RUNS, SCALES, UNIT, HAS_OFFSETS, the type Block, and:
//   decode       fills block `index` of a row
//   run_column   the first column of one of a block's runs
//   code_shift   how many bits above the lowest a code was left
//   row_scale    a factor of a whole row, which `decode` leaves out
// Its codebook, if it has one, lies in the address space BOOK_SPACE.

#define INTEGER_UNIT 16777216.0f

// Gives a kernel its codebook, in threadgroup memory if it has room there: look-ups would thrash the 8 KB first-level
// cache. STAGED_BOOK_SIZE counts units of 16 bytes.
#if STAGED_BOOK_SIZE
#define BOOK_SPACE threadgroup
inline const threadgroup uint4* stage_book(threadgroup uint4* staged, const device uchar* book, uint t) {
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (uint i = t; i < STAGED_BOOK_SIZE; i += THREADS) staged[i] = ((const device uint4*)book)[i];
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return staged;
}
#else
#define BOOK_SPACE device
inline const device uint4* stage_book(threadgroup uint4* staged, const device uchar* book, uint t) {
  return (const device uint4*)book;
}
#endif

template <typename Code, int runs, int scale_count> struct BlockOf {
  Code codes[8 * runs];
  float scales[scale_count], offsets[scale_count];
};

struct Packed {
  const device uchar* codes;
  const device uchar* scales;
  const device uchar* biases;
  uint cols;
};

// A dispatch binds six sources: segments of the expert cache, trunk matrices or pages of latents. A source is PARTS
// arrays. An expert's scales and biases lie in the same array as its codes.
#define SOURCE(part, i)                                                                \
  ((i) == 0 ? BYTES(part##0) : (i) == 1 ? BYTES(part##1) : (i) == 2 ? BYTES(part##2) : \
   (i) == 3 ? BYTES(part##3) : (i) == 4 ? BYTES(part##4) : BYTES(part##5))
#define CODES_OF(i) SOURCE(codes, i)
#if PARTS > 1
#define SCALES_OF(i) SOURCE(scales, i)
#else
#define SCALES_OF(i) CODES_OF(i)
#endif
#if PARTS > 2
#define BIASES_OF(i) SOURCE(biases, i)
#else
#define BIASES_OF(i) SCALES_OF(i)
#endif

// Where a matrix lies. The offsets are bytes, and a segment of the cache can exceed 4 GiB.
struct Location {
  ulong source, codes, scales, biases;
};

#define PACKED_AT(at)                                                            \
  {CODES_OF(uint(at.source)) + at.codes, SCALES_OF(uint(at.source)) + at.scales, \
   BIASES_OF(uint(at.source)) + at.biases, cols}

// A job is one matrix, or an expert's gate and up, and `count` vectors to multiply. Starts and strides count elements.
struct Job {
  ulong count, rows, x_start, y_start, y_stride;
  Location matrices[2];
};

// Extracts four codes from the four bytes of a word. One mask operation serves two of them.
inline void mask_bytes(thread half* codes, uint word, uint mask) {
  const half2 even = as_type<half2>(word & (mask * 0x10001u)), odd = as_type<half2>(word >> 8 & (mask * 0x10001u));
  codes[0] = even.x, codes[1] = odd.x, codes[2] = even.y, codes[3] = odd.y;
}

// Decodes four bytes that hold two 4-bit floats each. A code's sign, exponent and mantissa, placed in a half, give its
// value times 2^-14.
#define E2M1_UNIT 16384.0f
inline void e2m1_bytes(thread half* low, thread half* high, uint stride, uint word) {
  const uint lows = (word << 1 & 0x0e0e0e0eu) | (word << 4 & 0x80808080u);
  const uint highs = (word >> 3 & 0x0e0e0e0eu) | (word & 0x80808080u);
  const half2 low_even = as_type<half2>(lows << 8 & 0xff00ff00u), low_odd = as_type<half2>(lows & 0xff00ff00u);
  const half2 high_even = as_type<half2>(highs << 8 & 0xff00ff00u), high_odd = as_type<half2>(highs & 0xff00ff00u);
  low[0] = low_even.x, low[stride] = low_odd.x, low[2 * stride] = low_even.y, low[3 * stride] = low_odd.y;
  high[0] = high_even.x, high[stride] = high_odd.x, high[2 * stride] = high_even.y, high[3 * stride] = high_odd.y;
}

inline float power_of_two(uint biased_exponent) { return as_type<float>(biased_exponent << 23); }
