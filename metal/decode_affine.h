// MLX's affine quantization: codes of BITS bits, and a scale and bias of the kind KIND for GROUP of them.
// If CENTERED, the middle code is zero and no biases are stored.
#define ROW_THREADS 1
#define BOOK_SIZE 0

inline void decode(thread const Packed& m, const threadgroup half4* book, uint row, uint v, thread float4* w) {
  for (uint r = 0; r < 4; r++) {
    const ulong octet = OCTET(row + r, v), group = octet / (GROUP / 8);
    const float scale = number_at(KIND, m.scales, group);
    const float bias = CENTERED ? -scale * (1 << (BITS - 1)) : number_at(KIND, m.biases, group);

    // Eight codes are BITS bytes, which are whole words at 4 and 8 bits.
    ulong codes = 0;
#if BITS % 4 == 0
    for (uint i = 0; i < BITS / 4; i++)
      codes |= ulong(((const device uint*)m.codes)[octet * (BITS / 4) + i]) << (32 * i);
#else
    for (uint i = 0; i < BITS; i++) codes |= ulong(m.codes[octet * BITS + i]) << (8 * i);
#endif
    for (uint i = 0; i < 8; i++)
      w[2 * r + i / 4][i % 4] = float(uint(codes >> (BITS * i)) & ((1u << BITS) - 1)) * scale + bias;
  }
}

inline float row_scale(thread const Packed& m, uint row) { return 1.0f; }
