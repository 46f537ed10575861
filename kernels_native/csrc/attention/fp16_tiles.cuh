// What the two kernels of attention with fp16 sums share: their parameters, the scratch between
// them, and the scales that keep every fp16 sum in range.
//
// The scratch holds each head's keys and values as a stream of tiles, and a tile as mma's B
// fragments in the order in which they are used. A fragment is one Vector for each lane of a warp,
// and feeds two instructions: pairs 0 and 1 the first, pairs 2 and 3 the second.
//
// A step is 16 keys, and a chunk 8 channels. Lane 4 g + t holds:
//   keys    [width / 16][steps]: of keys g and g + 8, half of chunk t + 4 (fragment's row / 2).
//           Any order of channels gives the same scores, as long as the queries have it too.
//   values  [width / 16 / run][steps][run]: of keys 2 t, 2 t + 1, 2 t + 8 and 2 t + 9, two channels
//           of chunk g / 2 + 4 (g % 2) of a group of 64. A lane's results are then whole chunks.
#pragma once
#include "attention/head_tensor.cuh"
#include "elements.cuh"

namespace halo {

constexpr int kFragmentBytes = 32 * sizeof(Vector);

// What a tile's scores and values must be multiplied by.
struct alignas(8) TileScales {
  float scores, values;
};

struct Fp16AttentionParams {
  HeadTensor q, k, v, out;
  Vector* fragments;
  TileScales* scales;
  i32 q_dtype, k_dtype, v_dtype, out_dtype;
  i32 key_heads, group;  // a group of query heads shares a head of keys
  i32 first_key_head;    // the scratch's first, counted through the whole batch
  i32 queries, keys, width;
  i32 tile_keys, key_tiles, run;
  i32 whole_blocks;  // the blocks after these take half as many queries
  i32 removes_mean;
  float key_factor, score_factor;  // their product is the scores' scale, times log2(e)
  float limit, for_nan;  // results are clamped to the first, and a NaN becomes the second
};

// Queries and keys are scaled to at most 2^4, and values to 2^8. No sum of 128 products, of the
// first two or of the last with weights up to 1, can then pass 2^15.
constexpr int kOperandBits = 4, kValueBits = 8;

// The larger of `size` and |x|. What is not finite does not count, and so spoils nothing else.
HALO_DEVICE float grow_size(float size, float x) { return fmaxf(size, fmaf(x, 0, fabsf(x))); }

// Multiplying by `up` brings numbers of this size just under 2^kBits, and `down` undoes it.
template <int kBits>
struct PowerOfTwo {
  float up, down;

  HALO_DEVICE explicit PowerOfTwo(float size) {
    const u32 exponent = max(__float_as_uint(size) >> 23, 16u) + 1 - kBits;
    up = __uint_as_float((254 - exponent) << 23), down = __uint_as_float(exponent << 23);
  }
};

}  // namespace halo
