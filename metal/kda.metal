// KDA's recurrence, on what kda_inputs.metal prepared. The columns of a head's state do not depend on each other, so
// no thread waits for one outside its SIMD-group.
//
// Grid: 4 DIM threads for each head. Eight lanes share two columns, and each keeps an eighth of them in registers.
constexpr uint LANES = 8, KEYS = DIM / LANES, COLUMNS = 2;

const uint t = thread_position_in_grid.x, tokens = prepared_shape[0], heads = prepared_shape[1];
const uint head = t / (4 * DIM), first_key = t % LANES * KEYS, column = t % (4 * DIM) / LANES * COLUMNS;
const uint first_element = (head * DIM + first_key) * DIM + column;

float s[KEYS][COLUMNS];
UNROLL for (uint i = 0; i < KEYS; i++)
  UNROLL for (uint c = 0; c < COLUMNS; c++) s[i][c] = (state + first_element)[i * DIM + c];

// The main loop.
for (uint token = 0; token < tokens; token++) {
  const ulong token_head = token * heads + head;
  const device float* q = prepared + token_head * (4 * DIM) + first_key;
  const device float* k = q + DIM;
  const device float* v = prepared + token_head * (4 * DIM) + 2 * DIM + column;
  const device float* decay = q + 3 * DIM;

  // Decay the state, and recall what it holds for this key.
  float keys[KEYS], updates[COLUMNS], outputs[COLUMNS];
  UNROLL for (uint i = 0; i < KEYS; i++) keys[i] = k[i];
  UNROLL for (uint c = 0; c < COLUMNS; c++) {
    float recalled = 0.0f;
    UNROLL for (uint i = 0; i < KEYS; i++) {
      s[i][c] *= decay[i];
      recalled = fma(s[i][c], keys[i], recalled);
    }
    updates[c] = recalled;
  }
  UNROLL for (uint c = 0; c < COLUMNS; c++) updates[c] = rates[token_head] * (v[c] - lane_sum<LANES>(updates[c]));

  // Correct it towards the value, and read it with the query.
  UNROLL for (uint c = 0; c < COLUMNS; c++) {
    outputs[c] = 0.0f;
    UNROLL for (uint i = 0; i < KEYS; i++) {
      s[i][c] = fma(keys[i], updates[c], s[i][c]);
      outputs[c] = fma(s[i][c], q[i], outputs[c]);
    }
  }
  UNROLL for (uint c = 0; c < COLUMNS; c++) outputs[c] = lane_sum<LANES>(outputs[c]);
  if (t % LANES == 0) UNROLL for (uint c = 0; c < COLUMNS; c++) y[token_head * DIM + column + c] = outputs[c];
}

UNROLL for (uint i = 0; i < KEYS; i++)
  UNROLL for (uint c = 0; c < COLUMNS; c++) (new_state + first_element)[i * DIM + c] = s[i][c];
