// Goes before every kernel, after the #defines that specialize it.
//
// The kernels keep to constructs that MLX's own use, and that the tests' emulator can check.
// Threadgroup arrays are declared at a body's outermost scope, and every pointer names its address space.

#define KIND_F32 0
#define KIND_F16 1
#define KIND_BF16 2

inline float number_at(int kind, const device uchar* numbers, ulong i) {
  if (kind == KIND_F32) return ((const device float*)numbers)[i];
  if (kind == KIND_F16) return float(((const device half*)numbers)[i]);
  return as_type<float>(uint(((const device ushort*)numbers)[i]) << 16);
}

// An MXFP4 code's sign, two exponent bits and mantissa bit, set in a half, read as its value times 2^-14.
inline float e2m1(uint code) { return float(as_type<half>(ushort((code & 7) << 9 | (code & 8) << 12))) * 16384.0f; }

inline float4 four_at(const device float* p) { return float4(p[0], p[1], p[2], p[3]); }

inline float logistic(float x) { return 1.0f / (1.0f + metal::precise::exp(-x)); }

// cap tanh(x / cap), or x when the cap is 0. Beyond 15, tanh is 1, and some GPUs give NaN for it.
inline float capped(float x, float cap) {
  if (cap == 0.0f) return x;
  float ratio = x / cap;
  return cap * metal::precise::tanh(ratio > 15.0f ? 15.0f : ratio < -15.0f ? -15.0f : ratio);
}

inline float activate(float gate, float up, float gate_cap, float up_cap, float limit) {
  if (limit != 0.0f) gate = gate > limit ? limit : gate, up = up > limit ? limit : up < -limit ? -limit : up;
  return capped(gate, gate_cap) * logistic(gate) * capped(up, up_cap);
}

// Two sums over a threadgroup of `threads`, given to all of them. `shared` holds 16 floats.
inline float2 group_sums(float a, float b, threadgroup float* shared, uint t, uint threads) {
  a = simd_sum(a);
  b = simd_sum(b);
  if (t % 32 == 0) {
    shared[t / 32] = a;
    shared[8 + t / 32] = b;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  float2 sums = float2(0.0f);
  for (uint i = 0; i < threads / 32; i++) sums += float2(shared[i], shared[8 + i]);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return sums;
}

// A decoder (decode_*.h) is specialized by ROWS and COLS, and defines:
//   ROW_THREADS   how many neighbouring threads should take different rows, so that their loads are adjacent
//   BOOK_SIZE     the half4s of its codebook, which the kernel stages in threadgroup memory; 0 if it has none
//   decode        w[2 r], w[2 r + 1] = columns 8 v to 8 v + 7 of row `row + r`, for r below 4
//   row_scale     a factor that `decode` leaves out
// Four divides `row`. Rows past the last decode to anything.
struct Packed {
  const device uchar* codes;
  const device uchar* scales;
  const device uchar* biases;
};

// The place of those eight columns among all of a row-major matrix's.
#define OCTET(row, v) (ulong(min(uint(row), uint(ROWS - 1))) * (COLS / 8) + (v))

// The matrix whose parts lie at three byte offsets in a pool. A pool can exceed 4 GiB.
#define PACKED_AT(pool, offsets) {(pool) + (offsets)[0], (pool) + (offsets)[1], (pool) + (offsets)[2]}

// The cache is at most four arrays. All are bound, so that one dispatch serves experts anywhere in it.
#define BYTES(array) ((const device uchar*)(array))
#define POOL(i) ((i) == 0 ? BYTES(pool0) : (i) == 1 ? BYTES(pool1) : (i) == 2 ? BYTES(pool2) : BYTES(pool3))
