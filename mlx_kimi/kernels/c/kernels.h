// Compiles every kernel for one instruction set. The file that includes this one must first define:
//
//   vf, LANES                  a vector of floats that may have any alignment, and its number of lanes
//   vi, lane_min, lane_max     a vector of LANES integers, and the lane-wise minimum and maximum of two
//   TILE_TOKENS                how many groups of four vectors fit in the registers, with some to spare
//   EXPORT(name)               the exported name of this instruction set's copy of a function
//   load_f16, load_bf16        load LANES 16-bit floats
//   load_u8, load_codes        load LANES unsigned integers, of 8 bits or of fewer, as floats
//   load_powers                loads LANES of MXFP4's power-of-two scales
//   load_affine4, load_mxfp4   load LANES 4-bit codes and dequantize them
//   load_vectors               loads LANES floats from the codebook vectors of two consecutive positions
//   sum_each                   adds up the lanes of each of four vectors
//   half_at                    loads one float16
//   repeat_16_bytes            loads 16 bytes into both halves of a 32-byte vector
//   shuffled                   looks up each of 32 bytes in a table of 16
//   nibble_products            optional: returns partial sums of 128 4-bit codes times their inputs' Planes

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
