// MLX's affine quantization: codes of BITS bits, and a scale and bias of the kind KIND for GROUP of them.
#define ROW_THREADS 1
#define BOOK_SIZE 0

inline void decode(thread const Packed& m, const threadgroup half4* book, uint row, uint v, thread float4* w) {
  for (uint r = 0; r < 4; r++) {
    ulong octet = OCTET(row + r, v), codes = 0;
    for (uint i = 0; i < BITS; i++) codes |= ulong(m.codes[octet * BITS + i]) << (8 * i);
    float scale = number_at(KIND, m.scales, octet / (GROUP / 8)), bias = number_at(KIND, m.biases, octet / (GROUP / 8));
    for (uint i = 0; i < 8; i++) w[2 * r + i / 4][i % 4] = float(uint(codes >> (BITS * i)) & ((1u << BITS) - 1)) * scale + bias;
  }
}

inline float row_scale(thread const Packed& m, uint row) { return 1.0f; }
