// KDA's first step, in which no token depends on another: the convolutions, the norms of q and k, and the gates.
// `prepared` is [token][head][q, k, v, decay][DIM], and `rates` is β.
//
// Grid: a SIMD-group for each head, by the tokens.
constexpr uint EACH = (DIM + 31) / 32, PAST = TAPS - 1;

const uint lane = thread_index_in_threadgroup, head = threadgroup_position_in_grid.x;
const uint token = threadgroup_position_in_grid.y, tokens = q_shape[0], channels = q_shape[1];
const ulong token_head = ulong(token) * (channels / DIM) + head;
device float* results = prepared + token_head * (4 * DIM);

// Convolve q, k and v over time. The last token's window, less its oldest input, is the new tail.
UNROLL for (uint which = 0; which < 3; which++) {
  const device uchar* inputs = which == 0 ? BYTES(q) : which == 1 ? BYTES(k) : BYTES(v);
  const device float* taps = which == 0 ? q_conv : which == 1 ? k_conv : v_conv;
  float values[EACH], squares = 0.0f;
  UNROLL for (uint i = 0; i < EACH; i++) {
    const uint channel = head * DIM + min(32 * i + lane, uint(DIM - 1));
    float sum = 0.0f;
    UNROLL for (uint j = 0; j < TAPS; j++) {
      const float input = token + j < PAST ? tail[(which * PAST + token + j) * channels + channel]
                                           : LOAD(inputs, ulong(token + j - PAST) * channels + channel);
      sum = fma(taps[channel * TAPS + j], input, sum);
      if (j && token + 1 == tokens) new_tail[(which * PAST + j - 1) * channels + channel] = input;
    }
    values[i] = 32 * i + lane < DIM ? sum * logistic(sum) : 0.0f;
    squares = fma(values[i], values[i], squares);
  }
  const float scale = which == 2 ? 1.0f : metal::precise::rsqrt((simd_sum(squares) + 1e-6f) * (which ? 1 : DIM));
  UNROLL for (uint i = 0; i < EACH; i++)
    if (32 * i + lane < DIM) results[which * DIM + 32 * i + lane] = values[i] * scale;
}

// The decay gate. Near 0, log(1 + e) needs its series.
const float rate = metal::precise::exp(a_log[head]);
UNROLL for (uint i = 0; i < EACH; i++) {
  const uint column = 32 * i + lane;
  if (column >= DIM) continue;
  const float z = LOAD(decay, token_head * DIM + column) + dt_bias[head * DIM + column];
  const float e = metal::precise::exp(min(z, 20.0f));
  const float series = e * (1.0f - e * (0.5f - e * (1.0f / 3.0f - e / 4.0f)));
  const float softplus = z > 20.0f ? z : e < 0.02f ? series : metal::precise::log(1.0f + e);
  const float log_decay = lower_bound != 0.0f ? lower_bound * logistic(rate * z) : -rate * softplus;
  results[3 * DIM + column] = metal::precise::exp(log_decay);
}
if (lane == 0) rates[token_head] = logistic(float(beta[token_head]));
