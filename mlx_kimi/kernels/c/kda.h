// The `kda` operation of kernels/kda.py, for one or more tokens. A head's state stays in the processor's cache.

typedef struct {
  const float *projected[3];         // q, k and v: [tokens][channels]
  const float *decay, *beta, *gate;  // beta is [tokens][heads]
  const float *conv[3];              // [channels][taps]
  const float *a_log, *dt_bias, *norm;
  const float *tail, *state;  // [3][taps - 1][channels] and [heads][key][value]
  float *out, *new_tail, *new_state;
  long tokens, heads, dim, taps;
  double lower_bound, eps;  // A lower bound of 0 selects the softplus gate.
} Kda;

// Returns one head's q, k or v input for token t. A negative t is an earlier token, and is read from the tail.
INLINE const float *kda_input(const Kda *k, int which, long t, long head) {
  long channels = k->heads * k->dim, before = k->taps - 1;
  const float *row = t < 0 ? k->tail + (which * before + before + t) * channels : k->projected[which] + t * channels;
  return row + head * k->dim;
}

// Applies the delta rule to `vectors` · LANES value columns of the state. No column depends on another.
INLINE void delta_rule(const int vectors, long dim, const float *from, float *to, const float *q, const float *k,
                       const float *v, const float *decay, float beta, float *o) {
  vf update[8], read[8];
  UNROLL for (int j = 0; j < vectors; j++) update[j] = read[j] = (vf){0};
  for (long i = 0; i < dim; i++) {
    float weight = k[i] * decay[i];
    UNROLL for (int j = 0; j < vectors; j++) update[j] += load(from + i * dim + j * LANES) * weight;
  }
  UNROLL for (int j = 0; j < vectors; j++) update[j] = (load(v + j * LANES) - update[j]) * beta;
  for (long i = 0; i < dim; i++) {
    float kept = decay[i], key = k[i], query = q[i];
    UNROLL for (int j = 0; j < vectors; j++) {
      vf s = load(from + i * dim + j * LANES) * kept + update[j] * key;
      store(to + i * dim + j * LANES, s);
      read[j] += s * query;
    }
  }
  UNROLL for (int j = 0; j < vectors; j++) store(o + j * LANES, read[j]);
}

static void kda_task(const void *job, long head) {
  enum { WIDE = LANES > 8 ? 8 : 4 };
  const Kda *k = job;
  const long d = k->dim, taps = k->taps, channels = k->heads * d, first = head * d;
  float *state = scratch(), *qkv = state + d * d, *decay = qkv + 3 * d, *o = decay + d, *conv = o + d;
  float rate = expf(k->a_log[head]), bound = k->lower_bound;
  for (int which = 0; which < 3; which++)
    for (long j = 0; j < taps; j++)
      for (long i = 0; i < d; i++) conv[(which * taps + j) * d + i] = k->conv[which][(first + i) * taps + j];

  for (long t = 0; t < k->tokens; t++) {
    // Convolve over time, then normalize q and k.
    for (int which = 0; which < 3; which++) {
      float *restrict y = qkv + which * d;
      memset(y, 0, 4 * d);
      for (long j = 0; j < taps; j++) {
        const float *input = kda_input(k, which, t - (taps - 1) + j, head), *w = conv + (which * taps + j) * d;
        for (long i = 0; i < d; i++) y[i] += w[i] * input[i];
      }
      for (long i = 0; i < d; i++) y[i] *= sigmoid(y[i]);
      float scale = which == 2 ? 1 : 1 / sqrtf((dot(y, y, d) + 1e-6f) * (which == 0 ? d : 1));
      for (long i = 0; i < d; i++) y[i] *= scale;
    }

    // Compute the decay gate.
    const long at = t * channels + first;
    for (long i = 0; i < d; i++) decay[i] = k->decay[at + i] + k->dt_bias[first + i];
    if (bound) for (long i = 0; i < d; i++) decay[i] = bound * sigmoid(rate * decay[i]);
    else for (long i = 0; i < d; i++) decay[i] = -rate * (decay[i] > 20 ? decay[i] : log1pf(expf(decay[i])));
    for (long i = 0; i < d; i++) decay[i] = exp_of(decay[i]);

    // Update the state and read it.
    const float *from = t == 0 ? k->state + first * d : state;
    float *to = t == k->tokens - 1 ? k->new_state + first * d : state, beta = sigmoid(k->beta[t * k->heads + head]);
    long j = 0;
    for (; j + WIDE * LANES <= d; j += WIDE * LANES)
      delta_rule(WIDE, d, from + j, to + j, qkv, qkv + d, qkv + 2 * d + j, decay, beta, o + j);
    for (; j < d; j += LANES) delta_rule(1, d, from + j, to + j, qkv, qkv + d, qkv + 2 * d + j, decay, beta, o + j);

    // Normalize and gate the output.
    float scale = 1 / sqrtf(dot(o, o, d) / d + (float)k->eps), *restrict out = k->out + at;
    for (long i = 0; i < d; i++) out[i] = o[i] * scale * k->norm[i] * sigmoid(k->gate[at + i]);
  }
  for (int which = 0; which < 3; which++)
    for (long j = 0; j < taps - 1; j++)
      memcpy(k->new_tail + (which * (taps - 1) + j) * channels + first,
             kda_input(k, which, k->tokens - (taps - 1) + j, head), 4 * d);
}

void EXPORT(kda)(const Kda *job) { parallel_for(job->heads, kda_task, job); }
