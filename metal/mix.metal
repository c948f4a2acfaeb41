// The attention-residual average of saved[count][token][WIDTH] and current[token][WIDTH].
// Grid: 256 threads for each token. The softmax keeps a running maximum, so each candidate is read once.
constexpr uint EACH = (WIDTH + 255) / 256;
threadgroup float shared[16];

const uint t = thread_index_in_threadgroup;
const ulong token = threadgroup_position_in_grid.x, count = saved_shape[0], tokens = saved_shape[1];
float sums[EACH], top = -1e30f, total = 0.0f;
for (uint i = 0; i < EACH; i++) sums[i] = 0.0f;

for (ulong j = 0; j <= count; j++) {
  const device float* candidate = j < count ? saved + (j * tokens + token) * WIDTH : current + token * WIDTH;

  // Score the candidate.
  float values[EACH], product = 0.0f, squares = 0.0f;
  for (uint i = 0; i < EACH; i++) {
    const uint c = 256 * i + t;
    values[i] = c < WIDTH ? candidate[c] : 0.0f;
    product += c < WIDTH ? values[i] * norm[c] * proj[c] : 0.0f;
    squares += values[i] * values[i];
  }
  const float2 both = group_sums(product, squares, shared, t, 256);
  const float score = both.x * metal::precise::rsqrt(both.y / WIDTH + EPS);

  // Fold it into the average.
  const float peak = max(top, score);
  const float shrink = metal::precise::exp(top - peak), share = metal::precise::exp(score - peak);
  for (uint i = 0; i < EACH; i++) sums[i] = sums[i] * shrink + values[i] * share;
  total = total * shrink + share;
  top = peak;
}

for (uint i = 0; i < EACH && 256 * i + t < WIDTH; i++) y[token * WIDTH + 256 * i + t] = sums[i] / total;
