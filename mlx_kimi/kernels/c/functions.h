// exp, sigmoid and tanh to about 1e-7, and the dot product. The first three have no branches, so that the compiler
// vectorizes loops over them.

// Splits e^x into power · (1 + *rest), and returns the power of two. NaN stays NaN.
INLINE float exp_parts(float x, float *rest) {
  x = x < -87.f ? -87.f : x;
  x = x > 88.f ? 88.f : x;
  float shifted = x * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f;  // This rounds to a whole number.
  float r = x - n * 0.693359375f + n * 2.12194440e-4f;
  float series = 1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)))));
  *rest = r + r * r * series;
  return from_bits((to_bits(shifted) + 127) << 23);
}

// Returns e^x. A result that is too small to matter becomes 0, because products with it would be slow subnormals.
INLINE float exp_of(float x) {
  float rest, power = exp_parts(x, &rest);
  return x < -60.f ? 0.f : power + power * rest;
}

INLINE float sigmoid(float x) { return 1 / (1 + exp_of(-x)); }

// Computes tanh from e^2x - 1, which keeps its precision near 0.
INLINE float tanh_of(float x) {
  float rest, power = exp_parts(2 * (x > 20.f ? 20.f : x), &rest), less_one = power * rest + (power - 1);
  return less_one / (less_one + 2);
}

INLINE float dot(const float *a, const float *b, long count) {
  vf sums[4] = {0};
  long i = 0;
  for (; i + 4 * LANES <= count; i += 4 * LANES)
    UNROLL for (int k = 0; k < 4; k++) sums[k] += load(a + i + k * LANES) * load(b + i + k * LANES);
  float4 parts = sum_each(sums[0], sums[1], sums[2], sums[3]);
  float sum = (parts[0] + parts[1]) + (parts[2] + parts[3]);
  for (; i < count; i++) sum += a[i] * b[i];
  return sum;
}
