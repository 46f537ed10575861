// The first kernel of attention with fp16 sums: a block makes one tile (fp16_tiles.cuh), and a warp
// 16 keys by 64 channels of it.
//
// Where scores are summed in fp16, keys lose their mean, which changes no softmax and keeps scores
// small. Any vector near the mean serves, so every block of a head takes it from one small sample.
#pragma once
#include "attention/fp16_tiles.cuh"

namespace halo {

struct Fp16Encode {
  using Params = Fp16AttentionParams;
  static constexpr int kThreads = 512, kMinBlocks = 2, kWidest = 128;
  static constexpr u32 kSampleHash = 0x9e3779b1u;

  struct alignas(16) Shared {
    float medians[kThreads * 8], mean[kWidest];
    float key_sizes[kThreads / 32], value_sizes[kThreads / 32];
  };

  // It averages medians of three keys, so that an outlier in the sample does not move it.
  HALO_DEVICE static void find_mean(const Params& p, u64 first_key, Shared& shared) {
    const u32 chunks = p.width / 8, triples = p.tile_keys / 4;
    float keys[3][8];
    HALO_UNROLL for (int i = 0; i < 3; ++i) {
      const u32 key = u64((threadIdx.x / chunks * 3 + i + 1) * kSampleHash) * u32(p.keys) >> 32;
      const u64 from = first_key + key * p.k.token_stride + threadIdx.x % chunks * 16;
      unpack(load_vector(from, true), p.k_dtype, keys[i]);
    }
    HALO_UNROLL for (int i = 0; i < 8; ++i) {
      const float low = fminf(keys[0][i], keys[1][i]), high = fmaxf(keys[0][i], keys[1][i]);
      shared.medians[8 * threadIdx.x + i] = fmaxf(low, fminf(high, keys[2][i]));
    }
    __syncthreads();
    if (threadIdx.x < p.width) {
      float sum = 0;
      for (u32 i = 0; i < triples; ++i) sum += shared.medians[i * p.width + threadIdx.x];
      shared.mean[threadIdx.x] = sum / triples;
    }
    __syncthreads();
  }

  HALO_DEVICE static float largest_in_warp(float size) {
    return __uint_as_float(__reduce_max_sync(kFullWarp, __float_as_uint(size)));
  }

  HALO_DEVICE static float largest_in_block(float size, float* by_warp) {
    const u32 lane = threadIdx.x % 32;
    size = largest_in_warp(size);
    if (lane == 0) by_warp[threadIdx.x / 32] = size;
    __syncthreads();
    return largest_in_warp(lane < blockDim.x / 32 ? by_warp[lane] : 0);
  }

  HALO_DEVICE static float size_of(const float (&rows)[4][8]) {
    float size = 0;
    HALO_UNROLL for (int i = 0; i < 32; ++i) size = grow_size(size, rows[i / 8][i % 8]);
    return size;
  }

  HALO_DEVICE static void store(const Params& p, u32 index, const Vector& fragment) {
    Vector* const tile = p.fragments + u64(blockIdx.x) * (u32(p.width * p.tile_keys) / 4);
    tile[32 * index + fresh_thread_index() % 32] = fragment;
  }

  HALO_DEVICE static void run(const Params& p) {
    __shared__ Shared shared;
    const int steps = p.tile_keys / 16, step = threadIdx.x / 32 % steps;
    const int part = threadIdx.x / 32 / steps, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const int key_head = p.first_key_head + blockIdx.x / p.key_tiles;
    const int batch = key_head / p.key_heads, head = key_head % p.key_heads;
    const int first = blockIdx.x % p.key_tiles * p.tile_keys + 16 * step;

    Vector keys[4], values[4];
    HALO_UNROLL for (int i = 0; i < 4; ++i) {
      const int key = first + g + i % 2 * 8, chunk = 8 * part + i / 2 * 4 + t;
      keys[i] = load_vector(p.k.row(batch, key, head) + 16 * chunk, key < p.keys);
    }
    HALO_UNROLL for (int i = 0; i < 4; ++i) {
      const int key = first + 2 * t + i % 2 + i / 2 * 8, chunk = 8 * part + g / 2 + g % 2 * 4;
      values[i] = load_vector(p.v.row(batch, key, head) + 16 * chunk, key < p.keys);
    }
    if (p.removes_mean) find_mean(p, p.k.row(batch, 0, head), shared);

    float rows[4][8];
    HALO_UNROLL for (int i = 0; i < 4; ++i) {
      const float* mean = shared.mean + 64 * part + i / 2 * 32 + 8 * t;
      const float scale = first + g + i % 2 * 8 < p.keys ? p.key_factor : 0;
      unpack(keys[i], p.k_dtype, rows[i]);
      HALO_UNROLL for (int j = 0; j < 8; ++j)
        rows[i][j] = (rows[i][j] - (p.removes_mean ? mean[j] : 0)) * scale;
    }
    const PowerOfTwo<kOperandBits> key_scale(largest_in_block(size_of(rows), shared.key_sizes));
    HALO_UNROLL for (int i = 0; i < 4; ++i) {
      Vector fragment;
      HALO_UNROLL for (int j = 0; j < 4; ++j) {
        const float* pair = rows[i / 2 * 2 + j / 2] + i % 2 * 4 + j % 2 * 2;
        fragment.pair[j] = pack_pair<false>(pair[0] * key_scale.up, pair[1] * key_scale.up);
      }
      store(p, (4 * part + i) * steps + step, fragment);
    }

    HALO_UNROLL for (int i = 0; i < 4; ++i) unpack(values[i], p.v_dtype, rows[i]);
    const PowerOfTwo<kValueBits> value_scale(largest_in_block(size_of(rows), shared.value_sizes));
    HALO_UNROLL for (int i = 0; i < 4; ++i) {
      Vector fragment;
      HALO_UNROLL for (int j = 0; j < 4; ++j) {
        const int channel = 2 * i + j / 2, key = j % 2 * 2;
        fragment.pair[j] = pack_pair<false>(rows[key][channel] * value_scale.up,
                                            rows[key + 1][channel] * value_scale.up);
      }
      const int column = 4 * part + i, in_run = column & (p.run - 1);
      store(p, (p.width / 16 + column - in_run) * steps + step * p.run + in_run, fragment);
    }
    if (threadIdx.x == 0)
      p.scales[blockIdx.x] = {key_scale.down * p.score_factor, value_scale.down};
  }
};

}  // namespace halo
