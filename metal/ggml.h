// Helpers that the decoders of GGUF's encodings share. quants/ggml.py defines the encodings.
// GGUF stores STRUCT_WEIGHTS weights in a struct of STRUCT_BYTES, and a decoder's block is 32 of those weights.
#define RUNS 4

// A code that shares its byte with others is masked where it lies, this many bits up, in these encodings.
inline uint code_shift(uint i) {
#if defined(IS_Q4_0) || defined(IS_Q4_1) || defined(IS_Q4_K)
  return i / 16 * 4;
#elif defined(IS_Q2_K) || defined(IS_Q3_K) || defined(IS_TQ2_0)
  return i / 8 * 2;
#else
  return 0;
#endif
}

inline const device uchar* struct_at(thread const Packed& m, uint row, uint index) {
  return m.codes + (row * (m.cols / STRUCT_WEIGHTS) * STRUCT_BYTES + index / (STRUCT_WEIGHTS / 32) * STRUCT_BYTES);
}

inline uint short_at(const device uchar* p) { return *(const device ushort*)p; }
inline float half_at(const device uchar* p) { return float(*(const device half*)p); }

// Loads four bytes. A struct is aligned only as well as its size allows.
inline uint word_at(const device uchar* p) {
  if (STRUCT_BYTES % 4 == 0) return *(const device uint*)p;
  if (STRUCT_BYTES % 2 == 0) return as_type<uint>(ushort2(((const device ushort*)p)[0], ((const device ushort*)p)[1]));
  return as_type<uint>(uchar4(p[0], p[1], p[2], p[3]));
}

// Converts an integer below 2048 to a float, without a conversion instruction.
inline float small_integer(uint value) { return float(as_type<half>(ushort(value))) * INTEGER_UNIT; }

inline float row_scale(thread const Packed& m, uint row) { return 1.0f; }
