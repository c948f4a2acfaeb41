// Attention with an online softmax, a block of keys at a time, so that the scores never leave the processor's cache.

enum { QUERY_BLOCK = 48, KEY_BLOCK = 128 };

typedef struct {
  const float *queries;  // [groups][rows][key_width]
  const float *keys, *values;
  const int32_t *visible;  // The number of keys that each row sees, which is at least 1.
  float *out;              // [groups][rows][value_width]
  float *log_sums;         // [groups][rows]
  long groups, rows, key_width, value_width;
  long key_stride, key_group_stride, value_stride, value_group_stride;
  double scale;
} Attention;

static void attention_task(const void *job, long index) {
  const Attention *a = job;
  long blocks = CEIL_DIV(a->rows, QUERY_BLOCK), group = index / blocks, first = index % blocks * QUERY_BLOCK;
  long rows = MIN(QUERY_BLOCK, a->rows - first), at = group * a->rows + first, max_visible = 0, width = a->value_width;
  float *scores = scratch(), *queries = scores + QUERY_BLOCK * KEY_BLOCK, *out = a->out + at * width;
  float top[QUERY_BLOCK], total[QUERY_BLOCK], scale = a->scale;
  for (long i = 0; i < rows * a->key_width; i++) queries[i] = a->queries[at * a->key_width + i] * scale;
  for (long r = 0; r < rows; r++) {
    top[r] = -INFINITY, total[r] = 0;
    max_visible = a->visible[first + r] > max_visible ? a->visible[first + r] : max_visible;
  }
  memset(out, 0, 4 * rows * width);

  for (long key = 0; key < max_visible; key += KEY_BLOCK) {
    long keys = MIN(KEY_BLOCK, max_visible - key);
    memset(scores, 0, 4 * rows * KEY_BLOCK);
    add_dots(queries, a->key_width, rows, a->keys + group * a->key_group_stride + key * a->key_stride, a->key_stride,
             keys, a->key_width, scores, KEY_BLOCK);
    for (long r = 0; r < rows; r++) {
      float *s = scores + r * KEY_BLOCK, peak = top[r];
      int seen = MIN(keys, a->visible[first + r] - key);
      for (int k = 0; k < seen; k++) peak = s[k] > peak ? s[k] : peak;
      for (int k = 0; k < KEY_BLOCK; k++) s[k] = exp_of(k < seen ? s[k] - peak : -INFINITY);
      vf sums = {0};
      for (int k = 0; k < KEY_BLOCK; k += LANES) sums += load(s + k);
      float shrink = exp_of(top[r] - peak);
      for (long i = 0; peak > top[r] && i < width; i++) out[r * width + i] *= shrink;
      total[r] = total[r] * shrink + sum_each(sums, sums, sums, sums)[0];
      top[r] = peak;
    }
    add_weighted_rows(scores, KEY_BLOCK, rows, a->values + group * a->value_group_stride + key * a->value_stride,
               a->value_stride, keys, width, out, width);
  }
  for (long r = 0; r < rows; r++) {
    for (long i = 0; i < width; i++) out[r * width + i] /= total[r];
    a->log_sums[at + r] = top[r] + logf(total[r]);
  }
}

void EXPORT(attention)(const Attention *job) {
  parallel_for(job->groups * CEIL_DIV(job->rows, QUERY_BLOCK), attention_task, job);
}
