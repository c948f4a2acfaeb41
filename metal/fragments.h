// Products of 8 × 8 fragments on a SIMD-group. Each lane holds two neighbouring elements of one row.

// The row, and the first of the two columns, that a lane holds. MLX's products rely on the same layout.
inline uint fragment_row(uint lane) { return lane / 16 * 4 + lane / 2 % 4; }
inline uint fragment_column(uint lane) { return lane / 8 % 2 * 4 + lane % 2 * 2; }

// Returns this lane's elements of the matrix a b + c.
inline float2 multiply_add(float2 a, float2 b, float2 c) {
  simdgroup_matrix<float, 8, 8> left, right, addend, result;
  reinterpret_cast<thread float2&>(left.thread_elements()) = a;
  reinterpret_cast<thread float2&>(right.thread_elements()) = b;
  reinterpret_cast<thread float2&>(addend.thread_elements()) = c;
  simdgroup_multiply_accumulate(result, left, right, addend);
  return reinterpret_cast<thread float2&>(result.thread_elements());
}
