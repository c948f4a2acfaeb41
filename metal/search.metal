// The VQ encoder's beam search, as kernels/search.py defines it. Grid: a thread for each vector of x.
// All threads read the same entry at the same time, so the codebooks need no staging.
const ulong vector_index = thread_position_in_grid.x;
if (vector_index >= ulong(x_shape[0])) return;

uint chosen[BEAM];  // each path's entries, a byte each
UNROLL for (uint p = 0; p < BEAM; p++) chosen[p] = 0;

UNROLL for (uint stage = 0; stage < STAGES; stage++) {
  const device float* book = books + stage * 2048;
  const uint paths = stage == 0 ? 1 : BEAM, kept = stage == STAGES - 1 ? 1 : BEAM;

  // Recompute each path's residual. Updating the last stage's residuals would index registers, which spills them.
  float4 low[BEAM], high[BEAM];
  float lengths[BEAM];
  int best[BEAM];
  UNROLL for (uint p = 0; p < BEAM; p++) {
    best[p] = 0x7fffffff;
    if (p >= paths) continue;
    low[p] = four_at(x + 8 * vector_index), high[p] = four_at(x + 8 * vector_index + 4);
    UNROLL for (uint earlier = 0; earlier < STAGES; earlier++) {
      if (earlier >= stage) continue;
      const device float* entry = books + earlier * 2048 + 8 * (chosen[p] >> 8 * earlier & 255);
      low[p] -= four_at(entry), high[p] -= four_at(entry + 4);
    }
    lengths[p] = dot(low[p], low[p]) + dot(high[p], high[p]);
  }

  // Each entry finds the path that it fits best, and is inserted into the sorted list of candidates.
  for (uint entry = 0; entry < 256; entry++) {
    const float4 first = -2.0f * four_at(book + 8 * entry), second = -2.0f * four_at(book + 8 * entry + 4);
    int key = 0x7fffffff;
    UNROLL for (uint p = 0; p < BEAM; p++) {
      if (p >= paths) continue;
      const float error = lengths[p] + norms[stage * 256 + entry] + dot(low[p], first) + dot(high[p], second);
      key = min(key, as_type<int>((as_type<uint>(error) & ~0x1fffu) | p << 8 | entry));
    }
    UNROLL for (uint k = 0; k < BEAM; k++) {
      if (k >= kept) continue;
      const int held = best[k];
      best[k] = min(held, key), key = max(held, key);
    }
  }

  // The survivors become the paths.
  uint survivors[BEAM];
  UNROLL for (uint k = 0; k < BEAM; k++) {
    uint parent = 0;
    UNROLL for (uint p = 0; p < BEAM; p++) parent = p == (as_type<uint>(best[k]) >> 8 & 31) ? chosen[p] : parent;
    survivors[k] = parent | (as_type<uint>(best[k]) & 255) << 8 * stage;
  }
  UNROLL for (uint k = 0; k < BEAM; k++) chosen[k] = survivors[k];
}
UNROLL for (uint stage = 0; stage < STAGES; stage++)
  y[vector_index * STAGES + stage] = float(chosen[0] >> 8 * stage & 255);
