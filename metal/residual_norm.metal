// The steps between two sublayers: adds an update to the residual sum, takes the attention-residual average of the new
// sum and saved[saved_count][token][WIDTH], and normalizes that average. If `terms` is 1, there is no update.
//
// Grid: 256 threads for each token. The softmax keeps a running maximum, so each candidate is read once.
constexpr uint EACH = (WIDTH + 255) / 256;
threadgroup float shared[16];

const uint t = thread_index_in_threadgroup;
const ulong first = ulong(threadgroup_position_in_grid.x) * WIDTH + t, candidate_size = ulong(sum_shape[0]) * WIDTH;

float average[EACH];
UNROLL for (uint i = 0; i < EACH; i++) {
  average[i] = 0.0f;
  if (256 * i + t >= WIDTH) continue;
  average[i] = LOAD(sum, first + 256 * i) + (terms == 2 ? LOAD(update, first + 256 * i) : 0.0f);
  STORE(new_sum, first + 256 * i, average[i]);
}

// The sum is candidate 0. With no saved sums it is the average, and needs no score.
float top = -1e30f, total = saved_count ? 0.0f : 1.0f;
for (uint j = 0; saved_count && j <= saved_count; j++) {
  // Score the candidate.
  float values[EACH], product = 0.0f, squares = 0.0f;
  UNROLL for (uint i = 0; i < EACH; i++) {
    const uint c = 256 * i + t;
    values[i] = average[i];
    if (c >= WIDTH) continue;
    if (j) values[i] = LOAD(saved, (j - 1) * candidate_size + first + 256 * i);
    product = fma(values[i], score_norm[c] * score_proj[c], product);
    squares = fma(values[i], values[i], squares);
  }
  const float2 both = group_sums(product, squares, shared, t);
  const float score = both.x * metal::precise::rsqrt(both.y / WIDTH + eps);

  // Fold it into the average.
  const float peak = max(top, score);
  const float shrink = metal::precise::exp(top - peak), share = metal::precise::exp(score - peak);
  UNROLL for (uint i = 0; i < EACH; i++) average[i] = average[i] * shrink + values[i] * share;
  total = total * shrink + share;
  top = peak;
}

float squares = 0.0f;
UNROLL for (uint i = 0; i < EACH; i++) {
  average[i] /= total;
  squares = fma(average[i], average[i], squares);
}
const float scale = metal::precise::rsqrt(group_sums(squares, 0.0f, shared, t).x / WIDTH + eps);
UNROLL for (uint i = 0; i < EACH; i++)
  if (256 * i + t < WIDTH) STORE(y, first + 256 * i, average[i] * scale * weight[256 * i + t]);
