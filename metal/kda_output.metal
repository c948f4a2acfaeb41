// KDA's last step: normalizes each head's output, and gates it. Grid: a SIMD-group for each head of each token.
constexpr uint EACH = (DIM + 31) / 32;

const uint lane = thread_index_in_threadgroup;
const ulong first = ulong(threadgroup_position_in_grid.x) * DIM + lane;
float values[EACH], squares = 0.0f;
UNROLL for (uint i = 0; i < EACH; i++) {
  values[i] = 32 * i + lane < DIM ? outputs[first + 32 * i] : 0.0f;
  squares = fma(values[i], values[i], squares);
}
const float scale = metal::precise::rsqrt(simd_sum(squares) / DIM + eps);
UNROLL for (uint i = 0; i < EACH; i++)
  if (32 * i + lane < DIM)
    STORE(y, first + 32 * i, values[i] * scale * norm[32 * i + lane] * logistic(LOAD(gate, first + 32 * i)));
