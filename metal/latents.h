// Reads a page of cached latents in place. A latent has WIDTH elements. They are floating-point numbers of type KIND
// or, if GROUP is defined, 8-bit codes with a scale and a bias of type KIND for every GROUP codes.

// Loads columns `column + step` and `column + step + 1` of a row. `column` and WIDTH are even, and `step` is a constant
// multiple of 64.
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
  uint first_position, end_position, page_rows;  // These describe the pages that this dispatch binds.
  uint seen_by_first;                            // Positions that the first token sees. Each later one sees one more.
  uint chosen_count;                             // Positions listed for each token, or 0 to attend to all.
  uint latent_stride, rest_stride, rest_start;   // These locate the two parts of a head's query.
};
