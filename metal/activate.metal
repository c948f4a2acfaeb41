// SiTU, or SwiGLU when both caps are 0. Grid: a thread for each column, padded to 256, by the tokens.
const uint column = thread_position_in_grid.x, width = gate_shape[1];
const ulong at = ulong(thread_position_in_grid.y) * width + column;
if (column < width) y[at] = activate(gate[at], up[at], GATE_CAP, UP_CAP, LIMIT);
