// GGUF's TQ1_0 and TQ2_0: weights of -1, 0 or 1, stored plus one, under a single scale at the struct's end.
#define SCALES 1
#define UNIT INTEGER_UNIT
#define HAS_OFFSETS 1
typedef BlockOf<half, RUNS, SCALES> Block;

inline uint run_column(uint index, uint run) {
#if defined(IS_TQ2_0)
  return index / 4 * 128 + index % 4 * 8 + 32 * run;
#else
  return 32 * index + 8 * run;
#endif
}

inline void decode(thread Block& block, thread const Packed& m, const BOOK_SPACE uint4* book, uint row, uint index) {
  const device uchar* b = struct_at(m, row, index);
  const uint part = index % 8;
  const device uchar* low = b + (part < 5 ? 0 : 32);
  const device uchar* high = b + (part < 5 ? 16 : part < 7 ? 32 : 48);
  const uint step = part < 7;
  UNROLL for (uint i = 0; i < 32; i += 4) {
#if defined(IS_TQ2_0)
    mask_bytes(block.codes + i, word_at(b + 8 * part + i % 8), 3u << code_shift(i));
#else
    // A byte is a fraction of 256. Multiplying it by 3^n drops its first n digits in base 3. The first 32 bytes hold
    // 160 weights, the next 16 hold 80, and the last 4 hold 16.
    const bool is_last = part == 7 && i >= 16;
    const uint n = part < 5 ? part : is_last ? (i - 16) / 4 : 2 * (part - 5) + i / 16;
    const uint word = word_at(i < 16 ? low + i : high + (i - 16) * step);
    const uint power = n == 4 ? 81 : 0x1b090301u >> 8 * n & 255u;
    UNROLL for (uint j = 0; j < 2; j++) {
      const uint rest = (word >> 8 * j & 0x00ff00ffu) * power & 0x00ff00ffu;
      const half2 pair = as_type<half2>(rest * 3 >> 8 & 0x00030003u);
      block.codes[i + j] = pair.x;
      block.codes[i + j + 2] = pair.y;
    }
#endif
  }
  block.scales[0] = half_at(b + STRUCT_BYTES - 2);
  block.offsets[0] = -block.scales[0];
}
