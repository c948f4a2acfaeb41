// Finishes vq_table.metal's products: adds up the splits of `partial`, and activates a gate and an up.
// Grid: a thread for each row, padded to 256, by the jobs. Jobs with no vector come last, and copy as in matvec.metal.
const device Job& job = ((const device Job*)jobs)[thread_position_in_grid.y];
const uint row = thread_position_in_grid.x, rows = uint(job.rows);
if (row >= rows) return;
if (job.count == 0) {
  y[job.y_start + row] = previous[job.y_start + row];
  return;
}

const device float* first = partial + ulong(thread_position_in_grid.y * matrices * splits) * rows + row;
const device float* last = first + (matrices - 1) * splits * rows;
float gate = 0.0f, result = 0.0f;
for (uint split = 0; split < splits; split++) {
  gate += first[split * rows];
  result += last[split * rows];
}
y[job.y_start + row] = matrices == 2 ? activate(gate, result, caps) : result;
