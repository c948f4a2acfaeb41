// x σ(gate). Grid: a thread for each element, padded to 256.
const uint i = thread_position_in_grid.x;
if (i < size) STORE(y, i, LOAD(x, i) * logistic(LOAD(gate, i)));
