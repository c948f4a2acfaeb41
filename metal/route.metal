// The router's choice: the TOP_K of EXPERTS by σ(logit) + bias, best first, and their unbiased weights.
// Grid: 256 threads for each token. Each SIMD-group finds the best TOP_K of its share, and then the first finds the
// best of those. TOP_K is at most 32.
constexpr uint EACH = (EXPERTS + 255) / 256, FINALISTS = 8 * TOP_K, FINALISTS_EACH = (FINALISTS + 31) / 32;
threadgroup float finalist_keys[FINALISTS];
threadgroup uint finalist_experts[FINALISTS];

const uint t = thread_index_in_threadgroup;
const ulong token = threadgroup_position_in_grid.x;

// A NaN ranks last, so that TOP_K different experts are still chosen.
float keys[EACH], key;
uint experts[EACH];
UNROLL for (uint i = 0; i < EACH; i++) {
  experts[i] = 256 * i + t;
  keys[i] = NO_KEY;
  if (experts[i] >= EXPERTS) continue;
  key = logistic(logits[token * EXPERTS + experts[i]]) + bias[experts[i]];
  keys[i] = key > -1e30f ? key : -1e30f;
}
for (uint rank = 0; rank < TOP_K; rank++) {
  const uint expert = take_best<EACH>(keys, experts, key);
  if (t % 32 == 0) {
    finalist_keys[t / 32 * TOP_K + rank] = key;
    finalist_experts[t / 32 * TOP_K + rank] = expert;
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);
if (t >= 32) return;

// Lane k keeps the expert of rank k.
float final_keys[FINALISTS_EACH];
uint final_experts[FINALISTS_EACH], kept = 0;
UNROLL for (uint i = 0; i < FINALISTS_EACH; i++) {
  const uint place = min(32 * i + t, uint(FINALISTS - 1));
  final_keys[i] = finalist_keys[place];
  final_experts[i] = finalist_experts[place];
}
for (uint rank = 0; rank < TOP_K; rank++) {
  const uint expert = take_best<FINALISTS_EACH>(final_keys, final_experts, key);
  if (t == rank) kept = expert;
}

const float score = t < TOP_K ? logistic(logits[token * EXPERTS + kept]) : 0.0f;
const float total = simd_sum(score) + 1e-20f;
if (t < TOP_K) {
  chosen[token * TOP_K + t] = kept;
  weights[token * TOP_K + t] = score / (renormalize ? total : 1.0f) * factor;
}
