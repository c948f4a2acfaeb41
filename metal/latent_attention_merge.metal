// Joins the splits of latent_attention.metal's `partial`, each by its share of the softmax's denominator.
// Grid: a thread for each column, padded to 64, by each head of each token.
const uint splits = partial_shape[0], queries = partial_shape[1], rank = partial_shape[2] - 2;
const uint column = thread_position_in_grid.x;
const ulong query = thread_position_in_grid.y;
if (column >= rank) return;

float top = -1e30f, total = 0.0f, sum = 0.0f;
for (uint split = 0; split < splits; split++) {
  const device float* part = partial + (split * queries + query) * (rank + 2);
  const float peak = max(top, part[rank]);
  const float shrink = metal::precise::exp(top - peak), share = metal::precise::exp(part[rank] - peak);
  total = total * shrink + part[rank + 1] * share;
  sum = sum * shrink + part[column] * share;
  top = peak;
}
STORE(y, query * rank + column, sum / total);
if (column == 0) log_sums[query] = top + metal::precise::log(total);
