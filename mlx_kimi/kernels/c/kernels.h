// Every kernel, for the instruction set of the file that includes this one. That file defines:
//
//   vf, LANES                  a vector of floats, at any alignment, and its length
//   vi, lesser, greater        as many integers, and the smaller and the larger of two in each lane
//   TILE_TOKENS                how many times four vectors fit in the registers, with some to spare
//   EXPORT(name)               the name of this set's copy of a function
//   load_f16, load_bf16        LANES numbers
//   load_u8, load_codes        LANES unsigned integers, of 8 bits or of fewer
//   load_powers                LANES of MXFP4's scales
//   load_affine4, load_mxfp4   LANES nibbles, as weights
//   load_vectors               LANES numbers from the codebook vectors of two positions in a row
//   sum_each                   the sums of four vectors
//   half_at, twice, shuffled   a float16; 16 bytes repeated; 32 bytes looked up in a table of 16
//   nibble_products            optional: partial sums of 128 nibbles times their Planes

INLINE vf load(const void *p) { return *(const vf *)p; }
INLINE void store(float *p, vf value) { *(vf *)p = value; }

#include "ggml_decoders.h"
#include "ggml_floats.h"
#include "decoders.h"
#include "functions.h"
#include "tiles.h"
#ifdef HAS_NIBBLE_PRODUCTS
#include "q4_integers.h"
#endif
#ifdef HAS_AVX2
#include "ggml_integers.h"
#endif
#ifdef HAS_VQ_TABLES
#include "vq_tables.h"
#endif
#include "attention.h"
#include "kda.h"
#include "matmul.h"
#include "matvec.h"
#include "rowwise.h"
#include "search.h"
