// The VQ encoder's beam search, as kernels/search.py defines it. Grid: a thread for each vector of x.
// All threads read the same entry at the same time, so the codebooks need no staging.
const ulong vector_index = thread_position_in_grid.x;
if (vector_index < ulong(x_shape[0])) {
  float4 low[BEAM], high[BEAM];  // what each path leaves of the vector
  uint chosen[BEAM];             // its entries, a byte each
  low[0] = four_at(x + 8 * vector_index), high[0] = four_at(x + 8 * vector_index + 4), chosen[0] = 0;

  for (uint stage = 0; stage < STAGES; stage++) {
    const device float* book = books + stage * 2048;
    const uint paths = stage == 0 ? 1 : BEAM, kept = stage == STAGES - 1 ? 1 : BEAM;
    float lengths[BEAM];
    int best[BEAM];
    for (uint p = 0; p < paths; p++) lengths[p] = dot(low[p], low[p]) + dot(high[p], high[p]);
    for (uint k = 0; k < kept; k++) best[k] = 0x7fffffff;

    // Each entry finds its path, and sinks into the sorted list.
    for (uint entry = 0; entry < 256; entry++) {
      const float4 first = -2.0f * four_at(book + 8 * entry), second = -2.0f * four_at(book + 8 * entry + 4);
      int key = 0x7fffffff;
      for (uint p = 0; p < paths; p++) {
        const float error = lengths[p] + norms[stage * 256 + entry] + dot(low[p], first) + dot(high[p], second);
        key = min(key, as_type<int>((as_type<uint>(error) & ~0x1fffu) | p << 8 | entry));
      }
      for (uint k = 0; k < kept; k++) {
        const int held = best[k];
        best[k] = min(held, key), key = max(held, key);
      }
    }

    // The survivors become the paths.
    float4 new_low[BEAM], new_high[BEAM];
    uint new_chosen[BEAM];
    for (uint k = 0; k < kept; k++) {
      const uint p = as_type<uint>(best[k]) >> 8 & 31, entry = as_type<uint>(best[k]) & 255;
      new_low[k] = low[p] - four_at(book + 8 * entry), new_high[k] = high[p] - four_at(book + 8 * entry + 4);
      new_chosen[k] = chosen[p] | entry << 8 * stage;
    }
    for (uint k = 0; k < kept; k++) low[k] = new_low[k], high[k] = new_high[k], chosen[k] = new_chosen[k];
  }
  for (uint stage = 0; stage < STAGES; stage++) y[vector_index * STAGES + stage] = float(chosen[0] >> 8 * stage & 255);
}
