// Operations on each token's row separately. MLX's CPU versions use one core, and take 17 ns per exponential.

typedef struct {
  const float *x, *other, *weight;
  float *y;
  long rows, width, count;
  float gate_cap, up_cap, limit, eps;
} RowJob;

static void activate_task(const void *job, long row) {
  const RowJob r = *(const RowJob *)job;
  const float *gate = r.x + row * r.width, *up = r.other + row * r.width;
  float *restrict y = r.y + row * r.width;
  if (r.limit) {
    float *clipped = scratch();
    for (long i = 0; i < r.width; i++) {
      clipped[i] = gate[i] > r.limit ? r.limit : gate[i];
      clipped[r.width + i] = up[i] > r.limit ? r.limit : up[i] < -r.limit ? -r.limit : up[i];
    }
    gate = clipped, up = clipped + r.width;
  }
  if (r.gate_cap)
    for (long i = 0; i < r.width; i++) y[i] = r.gate_cap * tanh_of(gate[i] / r.gate_cap) * sigmoid(gate[i]);
  else for (long i = 0; i < r.width; i++) y[i] = gate[i] * sigmoid(gate[i]);
  if (r.up_cap) for (long i = 0; i < r.width; i++) y[i] *= r.up_cap * tanh_of(up[i] / r.up_cap);
  else for (long i = 0; i < r.width; i++) y[i] *= up[i];
}

// Computes the SiTU activation, which is SwiGLU when both caps are 0.
void EXPORT(activate)(const float *gate, const float *up, long rows, long width, double gate_cap, double up_cap,
                      double limit, float *y) {
  RowJob job = {.x = gate, .other = up, .y = y, .width = width,
              .gate_cap = gate_cap, .up_cap = up_cap, .limit = limit};
  parallel_for(rows, activate_task, &job);
}

INLINE float inverse_rms(const float *x, long width, float eps) { return 1 / sqrtf(dot(x, x, width) / width + eps); }

static void rms_norm_task(const void *job, long row) {
  const RowJob r = *(const RowJob *)job;
  const float *x = r.x + row * r.width;
  float *restrict y = r.y + row * r.width, scale = inverse_rms(x, r.width, r.eps);
  for (long i = 0; i < r.width; i++) y[i] = x[i] * scale * r.weight[i];
}

void EXPORT(rms_norm)(const float *x, const float *weight, long rows, long width, double eps, float *y) {
  RowJob job = {.x = x, .weight = weight, .y = y, .width = width, .eps = eps};
  parallel_for(rows, rms_norm_task, &job);
}

static void attention_residual_task(const void *job, long row) {
  const RowJob r = *(const RowJob *)job;
  const float *candidates[r.count + 1];
  float scores[r.count + 1], top = -INFINITY, total = 0, *restrict y = r.y + row * r.width;
  for (long j = 0; j <= r.count; j++) {
    candidates[j] = j < r.count ? r.other + (j * r.rows + row) * r.width : r.x + row * r.width;
    scores[j] = dot(candidates[j], r.weight, r.width) * inverse_rms(candidates[j], r.width, r.eps);
    top = scores[j] > top ? scores[j] : top;
  }
  for (long j = 0; j <= r.count; j++) total += scores[j] = exp_of(scores[j] - top);
  memset(y, 0, 4 * r.width);
  for (long j = 0; j <= r.count; j++) {
    float share = scores[j] / total;
    for (long i = 0; i < r.width; i++) y[i] += share * candidates[j][i];
  }
}

// Averages saved[count][rows][width] and current[rows][width], as kernels/attention_residual.py defines.
void EXPORT(attention_residual)(const float *saved, long count, const float *current, const float *query, long rows,
                                long width, double eps, float *y) {
  RowJob job = {.x = current, .other = saved, .weight = query, .y = y,
              .rows = rows, .width = width, .count = count, .eps = eps};
  parallel_for(rows, attention_residual_task, &job);
}

static void row_sum_task(const void *job, long row) {
  const RowJob r = *(const RowJob *)job;
  const float *x = r.x + row * r.width;
  vf sums[4] = {0};
  for (long i = 0; i < r.width; i += 4 * LANES)
    UNROLL for (int k = 0; k < 4; k++) {
      if (k * LANES % 16 == 0) __builtin_prefetch(x + i + k * LANES + 512, 0, 2);
      sums[k] += load(x + i + k * LANES);
    }
  float4 parts = sum_each(sums[0], sums[1], sums[2], sums[3]);
  r.y[row] = parts[0] + parts[1] + parts[2] + parts[3];
}

// Sums each row. This does almost nothing but read, so it measures memory bandwidth. `width` is a multiple of 64.
void EXPORT(row_sums)(const float *x, long rows, long width, float *y) {
  RowJob job = {.x = x, .y = y, .width = width};
  parallel_for(rows, row_sum_task, &job);
}
