// The RMS norm of 16-bit activations with float32 weights. MLX's kernel would need a cast before and another after.
// Grid: 256 threads for each token.
threadgroup float shared[16];

const uint t = thread_index_in_threadgroup;
const ulong first = ulong(threadgroup_position_in_grid.x) * width;
float squares = 0.0f;
for (uint c = t; c < width; c += 256) squares = fma(LOAD(x, first + c), LOAD(x, first + c), squares);
const float scale = metal::precise::rsqrt(group_sums(squares, 0.0f, shared, t).x / float(width) + eps);
for (uint c = t; c < width; c += 256) STORE(y, first + c, LOAD(x, first + c) * scale * weight[c]);
