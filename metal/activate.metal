// The gated feed-forward's activation. Grid: a thread for each element, padded to 256.
const uint i = thread_position_in_grid.x;
if (i < size) STORE(y, i, activate(LOAD(gate, i), LOAD(up, i), caps));
