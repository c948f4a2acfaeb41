// GGUF's blocks, of BLOCK weights in SIZE bytes. ggml_codes.h or ggml_grids.h has the encoding's own `octet_at`.
#define ROW_THREADS 1

inline void decode(thread const Packed& m, const threadgroup half4* book, uint row, uint v, thread float4* w) {
  for (uint r = 0; r < 4; r++) {
    const device uchar* block = m.codes + OCTET(row + r, v) / (BLOCK / 8) * SIZE;
    Octet o;
    octet_at(o, block, 8 * v % BLOCK, (const threadgroup uchar*)book);
    for (uint i = 0; i < 8; i++) w[2 * r + i / 4][i % 4] = o.codes[i] * o.scale - o.least;
  }
}

inline float row_scale(thread const Packed& m, uint row) { return 1.0f; }
