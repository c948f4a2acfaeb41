// Causal attention of absorbed queries to latents that all heads share, with a running softmax: no score is stored.
// A latent serves as the key, and its first RANK elements as the value. A query's first RANK elements are in
// `q_latent`, and the others are in `q_rest`.
//
// Grid: 256 threads for each eight heads of each token, by the splits, which take the steps of eight positions in turn.
// Each SIMD-group has an eighth of the columns, so a latent is loaded once, and serves from registers as key and value.
// `partial` is [split][token][head][RANK sums, the top score, the sum of shares]. A dispatch goes on from `previous`,
// which is that of the pages before, and latent_attention_merge.metal finishes it.
constexpr uint FRAGMENTS = (WIDTH + 63) / 64, VALUE_FRAGMENTS = (RANK + 63) / 64;
constexpr float NO_SCORE = -1e30f;
threadgroup float2 scores[2 * 8 * 32];  // [side][SIMD-group][head][position]

const device AttentionSizes& sizes = *(const device AttentionSizes*)size_table;
const uint t = thread_index_in_threadgroup, simd_index = t / 32 % 8, split = threadgroup_position_in_grid.y;
const uint lane_row = fragment_row(t % 32), lane_column = fragment_column(t % 32);
const uint lane_start = 8 * simd_index + lane_column;  // in each 64 columns
const uint heads = sizes.heads, head_tiles = (heads + 7) / 8;
const uint token = threadgroup_position_in_grid.x / head_tiles;
const uint first_head = threadgroup_position_in_grid.x % head_tiles * 8;
const uint first_position = sizes.first_position, end = min(sizes.end_position, sizes.seen_by_first + token);
const uint chosen_count = sizes.chosen_count, page_rows = sizes.page_rows, stride = 8 * sizes.splits;

// Load the queries, transposed. Heads past the last repeat it, and columns past the last are zero.
float2 queries[FRAGMENTS];
UNROLL for (uint i = 0; i < 2 * FRAGMENTS; i++) {
  const ulong query = token * heads + min(first_head + lane_column + i % 2, heads - 1);
  const uint column = i / 2 * 64 + 8 * simd_index + lane_row;
  float value = 0.0f;
  if (column < RANK) value = LOAD(q_latent, query * sizes.latent_stride + column);
  else if (column < WIDTH) value = LOAD(q_rest, query * sizes.rest_stride + sizes.rest_start + column - RANK);
  queries[i / 2][i % 2] = value * scale;
}

// Load the partial results that the dispatch for the earlier pages left.
const ulong record = ulong((split * sizes.tokens + token) * heads + min(first_head + lane_row, heads - 1)) * (RANK + 2);
float2 sums[VALUE_FRAGMENTS];
UNROLL for (uint i = 0; i < VALUE_FRAGMENTS; i++) {
  const ulong at = record + min(64 * i + lane_start, RANK - 2u);
  sums[i] = first_position ? float2(previous[at], previous[at + 1]) : float2(0.0f);
}
float top = first_position ? previous[record + RANK] : NO_SCORE;
float total = first_position ? previous[record + RANK + 1] : 0.0f;

// The main loop.
const uint count = chosen_count ? chosen_count : max(end, first_position) - first_position;
for (uint first = 8 * split, side = 0; first < count; first += stride, side ^= 1) {
  // A lane reads one of the step's latents. In place of one that the token does not see, it reads the first.
  const uint place = first + lane_row;
  const uint position = chosen_count ? chosen[token * chosen_count + min(place, count - 1)] : first_position + place;
  const bool seen = place < count && position >= first_position && position < end;
  const uint row = seen ? position - first_position : 0, page_index = row / page_rows;
  const Packed page = {CODES_OF(page_index), SCALES_OF(page_index), BIASES_OF(page_index), WIDTH};
  float2 latents[FRAGMENTS];
  UNROLL for (uint i = 0; i < FRAGMENTS; i++) {
    const uint column = 64 * i + 64 <= WIDTH ? lane_start : min(lane_start, (WIDTH - 2u) % 64);
    latents[i] = latent_pair(page, row - page_index * page_rows, column, 64 * i);
  }

  // Score this SIMD-group's columns, and share that. The sides alternate, so one barrier a step is enough.
  float2 part = float2(0.0f);
  UNROLL for (uint i = 0; i < FRAGMENTS; i++) part = multiply_add(latents[i], queries[i], part);
  threadgroup float* written = (threadgroup float*)(scores + 256 * side + 32 * simd_index + 4 * lane_column) + lane_row;
  UNROLL for (uint i = 0; i < 2; i++) written[8 * i] = seen ? part[i] : NO_SCORE;
  threadgroup_barrier(mem_flags::mem_threadgroup);

  // Fold the step into the running softmax. Lanes 1 and 8 apart hold the same head.
  const threadgroup float2* parts = scores + 256 * side + 4 * lane_row + lane_column / 2;
  float2 score = parts[0];
  UNROLL for (uint other = 1; other < 8; other++) score += parts[32 * other];
  float peak = max(top, max(score.x, score.y));
  peak = max(peak, simd_shuffle_xor(peak, ushort(1)));
  peak = max(peak, simd_shuffle_xor(peak, ushort(8)));
  const float shrink = metal::precise::exp(top - peak);
  const float2 shares = float2(metal::precise::exp(score.x - peak), metal::precise::exp(score.y - peak));
  float share_sum = shares.x + shares.y;
  share_sum += simd_shuffle_xor(share_sum, ushort(1));
  share_sum += simd_shuffle_xor(share_sum, ushort(8));
  total = fma(total, shrink, share_sum);
  top = peak;
  UNROLL for (uint i = 0; i < VALUE_FRAGMENTS; i++) sums[i] = multiply_add(shares, latents[i], sums[i] * shrink);
}

if (first_head + lane_row >= heads) return;
UNROLL for (uint i = 0; i < 2 * VALUE_FRAGMENTS; i++) {
  const uint column = i / 2 * 64 + lane_start + i % 2;
  if (column < RANK) partial[record + column] = sums[i / 2][i % 2];
}
if (lane_start == 0) {
  partial[record + RANK] = top;
  partial[record + RANK + 1] = total;
}
