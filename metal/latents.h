// Reading a page of latents in place: floating-point numbers of the kind KIND, or, if GROUP is defined, 8-bit codes
// with a scale and a bias of that kind for GROUP of them. A latent has WIDTH numbers.

// Columns `column + step` and the next of a row. All three numbers are even, and `step` is a constant that 64 divides.
inline float2 latent_pair(thread const Packed& page, uint row, uint column, uint step) {
  const uint at = row * WIDTH + column;
#if defined(GROUP)
  const uint both = ((const device ushort*)(page.codes + at))[step / 2];
  const uint group = GROUP <= 64 ? at / GROUP : (at + step) / GROUP, group_step = GROUP <= 64 ? step / GROUP : 0;
  const float scale = load_number(KIND, advance(KIND, page.scales, group), group_step);
  const float bias = load_number(KIND, advance(KIND, page.biases, group), group_step);
  return float2(fma(float(both & 255u), scale, bias), fma(float(both >> 8), scale, bias));
#else
  const device uchar* first = advance(KIND, page.codes, at);
  return float2(load_number(KIND, first, step), load_number(KIND, first, step + 1));
#endif
}

// The sizes of one dispatch of latent_attention.metal. Strides and starts are elements.
struct AttentionSizes {
  uint tokens, heads, splits;
  uint first_position, end_position, page_rows;  // of the pages that are bound
  uint seen_by_first;                            // positions that the first token sees. Each later token sees one more
  uint chosen_count;                             // positions that are listed for each token. With 0, it sees them all
  uint latent_stride, rest_stride, rest_start;   // of the two parts of a head's query
};
