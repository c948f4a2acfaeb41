// Floating-point weights of the kind KIND.
#define ROW_THREADS 1
#define BOOK_SIZE 0

inline void decode(thread const Packed& m, const threadgroup half4* book, uint row, uint v, thread float4* w) {
  for (uint r = 0; r < 4; r++) {
    ulong first = 8 * OCTET(row + r, v);
    for (uint i = 0; i < 8; i++) w[2 * r + i / 4][i % 4] = number_at(KIND, m.codes, first + i);
  }
}

inline float row_scale(thread const Packed& m, uint row) { return 1.0f; }
