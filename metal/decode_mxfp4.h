// MXFP4: 4-bit floats, low nibble first, with one power of two for 32 of them.
#define ROW_THREADS 1
#define BOOK_SIZE 0

inline void decode(thread const Packed& m, const threadgroup half4* book, uint row, uint v, thread float4* w) {
  for (uint r = 0; r < 4; r++) {
    ulong octet = OCTET(row + r, v);
    uint codes = ((const device uint*)m.codes)[octet];
    float scale = as_type<float>(uint(m.scales[octet / 4]) << 23);
    for (uint i = 0; i < 8; i++) w[2 * r + i / 4][i % 4] = e2m1(codes >> (4 * i)) * scale;
  }
}

inline float row_scale(thread const Packed& m, uint row) { return 1.0f; }
