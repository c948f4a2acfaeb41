// All of KDA between its projections, for one token or a run of them.
// Grid: 2 DIM threads for each head. A thread keeps half a column of the head's state in registers throughout.
constexpr uint CHANNELS = HEADS * DIM, KEYS = DIM / 2, PAST = TAPS - 1;
threadgroup float queries[DIM], keys[DIM], decays[DIM], recalled[2 * DIM], outputs[2 * DIM], shared[16];

const uint t = thread_index_in_threadgroup, head = threadgroup_position_in_grid.x;
const uint column = t % DIM, first_key = t / DIM * KEYS, channel = head * DIM + column;
const bool leads = t < DIM;  // both halves compute a channel's inputs; one of them writes
const float rate = metal::precise::exp(a_log[head]);

float s[KEYS], window[3][TAPS], taps[3][TAPS];
for (uint i = 0; i < KEYS; i++) s[i] = state[(head * DIM + first_key + i) * DIM + column];
for (uint which = 0; which < 3; which++) {
  const device float* conv = which == 0 ? q_conv : which == 1 ? k_conv : v_conv;
  for (uint j = 0; j < TAPS; j++) taps[which][j] = conv[channel * TAPS + j];
  for (uint j = 0; j < PAST; j++) window[which][j] = tail[(which * PAST + j) * CHANNELS + channel];
}

for (int token = 0; token < q_shape[0]; token++) {
  const ulong at = ulong(token) * CHANNELS + channel;

  // Convolve q, k and v over time.
  float qkv[3];
  for (uint which = 0; which < 3; which++) {
    window[which][PAST] = which == 0 ? q[at] : which == 1 ? k[at] : v[at];
    float sum = 0.0f;
    for (uint j = 0; j < TAPS; j++) sum += taps[which][j] * window[which][j];
    for (uint j = 0; j < PAST; j++) window[which][j] = window[which][j + 1];
    qkv[which] = sum * logistic(sum);
  }

  // The decay gate. Near 0, log(1 + e) needs its series.
  const float z = decay[at] + dt_bias[channel], e = metal::precise::exp(min(z, 20.0f));
  const float series = e * (1.0f - e * (0.5f - e * (1.0f / 3.0f - e / 4.0f)));
  const float softplus = z > 20.0f ? z : e < 0.02f ? series : metal::precise::log(1.0f + e);
  const float gate_log = LOWER_BOUND != 0.0f ? LOWER_BOUND * logistic(rate * z) : -rate * softplus;

  // Share the head's vectors. The barriers in the sums publish them.
  if (leads) {
    queries[column] = qkv[0];
    keys[column] = qkv[1];
    decays[column] = metal::precise::exp(gate_log);
  }
  const float2 squares = group_sums(qkv[0] * qkv[0], qkv[1] * qkv[1], shared, t, 2 * DIM) / 2.0f;
  const float q_scale = metal::precise::rsqrt((squares.x + 1e-6f) * DIM);
  const float k_scale = metal::precise::rsqrt(squares.y + 1e-6f);

  // Decay the state, and recall what it holds for this key.
  float sum = 0.0f;
  for (uint i = 0; i < KEYS; i++) {
    s[i] *= decays[first_key + i];
    sum += s[i] * keys[first_key + i];
  }
  recalled[t] = sum * k_scale;
  threadgroup_barrier(mem_flags::mem_threadgroup);

  // Correct it towards the value, and read it with the query.
  const float surprise = qkv[2] - recalled[column] - recalled[DIM + column];
  const float update = logistic(beta[token * HEADS + head]) * surprise * k_scale;
  sum = 0.0f;
  for (uint i = 0; i < KEYS; i++) {
    s[i] += keys[first_key + i] * update;
    sum += s[i] * queries[first_key + i];
  }
  outputs[t] = sum * q_scale;
  threadgroup_barrier(mem_flags::mem_threadgroup);

  // Normalize and gate the output.
  const float o = outputs[column] + outputs[DIM + column];
  const float mean_square = group_sums(o * o, 0.0f, shared, t, 2 * DIM).x / (2 * DIM);
  if (leads) out[at] = o * metal::precise::rsqrt(mean_square + EPS) * norm[column] * logistic(gate[at]);
}

for (uint i = 0; i < KEYS; i++) new_state[(head * DIM + first_key + i) * DIM + column] = s[i];
for (uint which = 0; which < 3 && leads; which++)
  for (uint j = 0; j < PAST; j++) new_tail[(which * PAST + j) * CHANNELS + channel] = window[which][j];
