// A key (selection score) lower than any real expert's. It marks a candidate that is absent or has been taken.
#define NO_KEY (-3e38f)

// Removes the best of a SIMD-group's candidates, and gives its expert and its key to every lane.
// Of equal keys, the lower expert wins. A lane has `count` candidates.
template <uint count> inline uint take_best(thread float* keys, thread const uint* experts, thread float& best_key) {
  float lane_key = keys[0];
  UNROLL for (uint i = 1; i < count; i++) lane_key = max(lane_key, keys[i]);
  best_key = simd_max(lane_key);

  uint lane_expert = 0xffffffffu;
  UNROLL for (uint i = 0; i < count; i++)
    lane_expert = keys[i] == best_key ? min(lane_expert, experts[i]) : lane_expert;
  const uint best = simd_min(lane_expert);
  UNROLL for (uint i = 0; i < count; i++) keys[i] = experts[i] == best ? NO_KEY : keys[i];
  return best;
}
