// The router's choice: the TOP_K of EXPERTS by σ(logit) + bias, best first, and their unbiased weights.
// Grid: 256 threads for each token. An expert's rank is the number that beat it, so nothing is sorted.
threadgroup float keys[EXPERTS], picked[TOP_K];

const uint t = thread_index_in_threadgroup;
const ulong token = threadgroup_position_in_grid.x;

// A NaN ranks last, so that every rank is still taken once.
for (uint e = t; e < EXPERTS; e += 256) {
  const float key = logistic(logits[token * EXPERTS + e]) + bias[e];
  keys[e] = key > -1e30f ? key : -1e30f;
}
threadgroup_barrier(mem_flags::mem_threadgroup);

for (uint e = t; e < EXPERTS; e += 256) {
  const float key = keys[e];
  uint rank = 0;
  for (uint other = 0; other < EXPERTS && rank < TOP_K; other++)
    rank += keys[other] > key || (keys[other] == key && other < e) ? 1 : 0;
  if (rank < TOP_K) {
    chosen[token * TOP_K + rank] = float(e);
    picked[rank] = logistic(logits[token * EXPERTS + e]);
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);

for (uint k = t; k < TOP_K; k += 256) {
  float total = 1e-20f;
  for (uint i = 0; i < TOP_K; i++) total += picked[i];
  weights[token * TOP_K + k] = picked[k] / (RENORMALIZE ? total : 1.0f) * FACTOR;
}
