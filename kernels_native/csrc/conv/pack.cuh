// Turns a convolution's weights into the image that params.cuh describes, one block an output
// channel: Winograd's filter transform in fp32, a power-of-two scale, and the epilogue's table.
//
// The scale brings the channel's largest weight just under 2^-4. That keeps small weights clear of
// fp16's subnormals, and a run of fp16 sums clear of overflow.
#pragma once
#include "conv/params.cuh"
#include "elements.cuh"

namespace halo {

struct PackTap {
  i32 offset;                      // in elements
  u32 packed_offset, chunk_pitch;  // in bytes
  // For F(2,3) along rows, 1 or -1: the tap is (above + centre * itself + below) / 2. Otherwise 0.
  i32 centre;
};

struct PackSource {
  u64 weights;
  i64 out_stride, in_stride, time_stride, row_stride;  // in elements
  i32 channels, dtype;
  i32 packed_dtype;
  i32 taps;
  i32 time_taps, input_tile;
  u32 frame_pitch;
  PackTap tap[12];
};

struct PackParams {
  PackSource sources[2];  // the filter and its skip
  u64 packed, affine, bias;
  i32 bias_rows, bias_dtype;
  i32 channels, tile_channels;
  u32 tile_pitch;
  i32 transformed;
  float transform[6][3];
  // Factors for the whole sum and for the bias; and a power of two for the skip's weights alone,
  // which are summed in fp32 and so may pass 2^-4.
  float sum_factor, bias_factor, skip_ratio;
};

struct ConvPack {
  using Params = PackParams;
  static constexpr int kThreads = 256, kMinBlocks = 2;

  HALO_DEVICE static float read(const PackSource& s, int in_channel, int time, int tap) {
    const i64 at = blockIdx.x * s.out_stride + in_channel * s.in_stride + time * s.time_stride +
                   s.tap[tap].offset;
    const float own = load_element(s.weights, at, s.dtype);
    if (!s.tap[tap].centre) return own;
    const float above = load_element(s.weights, at - s.row_stride, s.dtype);
    const float below = load_element(s.weights, at + s.row_stride, s.dtype);
    return 0.5f * (above + below + s.tap[tap].centre * own);
  }

  HALO_DEVICE static float largest_weight(const Params& p) {
    __shared__ float warps[kThreads / 32];
    float largest = 0;
    for (const PackSource& s : p.sources) {
      for (int i = threadIdx.x; i < s.channels * s.taps; i += kThreads) {
        for (int time = 0; time < s.time_taps; ++time)
          largest = fmaxf(largest, fabsf(read(s, i / s.taps, time, i % s.taps)));
      }
    }
    for (int step = 16; step; step /= 2)
      largest = fmaxf(largest, __shfl_xor_sync(kFullWarp, largest, step));
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = largest;
    __syncthreads();
    for (const float other : warps) largest = fmaxf(largest, other);
    return largest;
  }

  HALO_DEVICE static void run(const Params& p) {
    const int channel = blockIdx.x;
    const bool real = channel < p.channels;
    const int exponent = real ? min(max(__float_as_int(largest_weight(p)) >> 23, 27), 227) : 122;
    const float scale = __int_as_float((249 - exponent) << 23);

    if (threadIdx.x < kAffineRows) {
      const int row = int(threadIdx.x) - 1;
      float value = row < 0 ? p.sum_factor * __int_as_float((exponent + 5) << 23) : 0;
      if (real && row >= 0 && row < p.bias_rows)
        value = p.bias_factor * load_element(p.bias, row * p.channels + channel, p.bias_dtype);
      reinterpret_cast<float*>(p.affine)[threadIdx.x * gridDim.x + channel] = value;
    }

    // The accumulator column that epilogue.cuh stores as this channel.
    const int within = channel % p.tile_channels;
    const int column = (within & ~30) | (within >> 1 & 3) << 3 | (within >> 3 & 3) << 1;
    const u64 tile = p.packed + u64(channel / p.tile_channels) * p.tile_pitch + 16 * column;

    HALO_NO_UNROLL for (int index = 0; index < 2; ++index) {
      const PackSource& s = p.sources[index];
      const float factor = index ? scale * p.skip_ratio : scale;
      const int octets = (s.channels + kChunk - 1) / kChunk * 4;
      for (int item = threadIdx.x; item < octets * s.taps; item += kThreads) {
        const int octet = item / s.taps, tap = item % s.taps;
        float values[3][8];
        HALO_UNROLL for (int time = 0; time < 3; ++time) {
          HALO_UNROLL for (int i = 0; i < 8; ++i) {
            const bool exists = real && time < s.time_taps && 8 * octet + i < s.channels;
            values[time][i] = exists ? factor * read(s, 8 * octet + i, time, tap) : 0;
          }
        }
        const u64 to = tile + s.tap[tap].packed_offset + octet / 4 * s.tap[tap].chunk_pitch +
                       octet % 4 * 16 * p.tile_channels;
        for (int time = 0; time < s.input_tile; ++time) {
          float taps[8];
          HALO_UNROLL for (int i = 0; i < 8; ++i) {
            taps[i] = time == 0 ? values[0][i] : time == 1 ? values[1][i] : values[2][i];
            if (p.transformed && index == 0) {
              const float(&row)[3] = p.transform[time];
              taps[i] = row[0] * values[0][i] + row[1] * values[1][i] + row[2] * values[2][i];
            }
          }
          store_vector(to + time * s.frame_pitch, pack(taps, s.packed_dtype), true);
        }
      }
    }
  }
};

}  // namespace halo
