// Norm, SiLU, padding and Winograd's input transform in one pass over the frames.
//
// A thread owns eight channels and keeps four or six vectors in flight. Without Winograd (m = 1)
// they are different pixels of one frame, which may be padded. For F(m,3) they are one pixel of the
// m + 2 frames of an input tile, which are normalised, put through SiLU, and turned by `transform`
// into as many fp16 frames. Along columns, the input tile is m + 2 neighbours in a row instead.
// A thread reads all it needs before it writes, so unpadded outputs may lie on top of inputs.
#pragma once
#include "ptx/math.cuh"

namespace halo {

enum NormKind : i32 { kNoNorm = 0, kGroupNorm = 1, kRmsNorm = 2 };
enum Border : i32 { kZeroBorder = 0, kReflect = 1, kReplicate = 2 };

struct NormParams {
  FrameLayout in_layout, out_layout;
  u64 gain, shift;  // fp32 [channels]
  i32 height, width, channels;
  i32 out_width, top, left;
  i32 item_step;  // the columns from one item to the next: 1 along columns, 0 along time
  i32 border;
  i32 kind;
  float slope, offset;  // of activate()
  float groups_per_channel;
  float eps;    // added to the mean square
  float floor;  // the least that the root mean square counts as
  float transform[6][6];  // with zeros in the columns of frames of zeros
  u64 inputs[48];  // zero for a frame of zeros
  u64 outputs[48];
  u64 stats[48];  // fp32 [groups][mean, 1 / deviation]
};

// x / (1 + 2^(x * slope + offset)): SiLU, or with a slope of 0 and an offset of minus infinity, x.
HALO_DEVICE float activate(float x, float slope, float offset) {
  return x * rcp_approx(1 + exp2_approx(fmaf(x, slope, offset)));
}

template <int kWinogradM>
struct Norm {
  using Params = NormParams;
#if __CUDA_ARCH__ / 100 == 8  // where six frames do not fit in a third of the registers
  static constexpr int kMinBlocks = kWinogradM == 1 ? 4 : kWinogradM == 2 ? 3 : 2;
#elif __CUDA_ARCH__ == 900
  static constexpr int kMinBlocks = 4;
#else
  static constexpr int kMinBlocks = kWinogradM == 1 ? 4 : 3;
#endif
  static constexpr int kThreads = 256;
  static constexpr int kItems = kWinogradM == 1 ? 4 : kWinogradM + 2;

  // The source of padded position `at`, or -1 for a zero.
  HALO_DEVICE static int source_of(int at, int size, int border) {
    if (u32(at) < u32(size)) return at;
    if (border == kZeroBorder) return -1;
    if (border == kReplicate) return at < 0 ? 0 : size - 1;
    return at < 0 ? -at : 2 * size - 2 - at;
  }

  // Sums over a pair of lanes: `first` in the one whose `bit` is clear, and `second` in the other.
  HALO_DEVICE static float trade(float first, float second, int bit) {
    const bool upper = threadIdx.x & bit;
    return (upper ? second : first) + __shfl_xor_sync(kFullWarp, upper ? first : second, bit);
  }

  // Each item's 1 / root mean square over its pixel's channels, summed in a fixed order. The four
  // lanes of a quad share the items out, and only pixels that straddle warps meet at a barrier.
  template <bool kIsBFloat>
  HALO_DEVICE static void rms_scales(const Params& p, const Vector (&vectors)[kItems], int lanes,
                                     int pixel, float (&scales)[kItems]) {
    float sums[kItems] = {};
    HALO_UNROLL for (int item = 0; item < kItems; ++item) {
      HALO_UNROLL for (int i = 0; i < 4; ++i) {
        float low, high;
        unpack_pair<kIsBFloat>(vectors[item].pair[i], low, high);
        sums[item] = fmaf(low, low, fmaf(high, high, sums[item]));
      }
    }
    constexpr int kOwn = (kItems + 3) / 4;
    float own[kOwn] = {trade(trade(sums[0], sums[1], 1), trade(sums[2], sums[3], 1), 2)};
    if constexpr (kOwn > 1) {
      own[1] = trade(sums[4], sums[5], 1);
      own[1] += __shfl_xor_sync(kFullWarp, own[1], 2);
    }
    const int span = min(lanes & -lanes, 32);
    HALO_UNROLL for (int bit = 4; bit < 32; bit *= 2) {
      if (bit >= span) break;
      HALO_UNROLL for (int k = 0; k < kOwn; ++k) own[k] += __shfl_xor_sync(kFullWarp, own[k], bit);
    }
    if (span < lanes) {
      __shared__ float spans[kThreads][kOwn];
      HALO_UNROLL for (int k = 0; k < kOwn; ++k) spans[threadIdx.x][k] = own[k], own[k] = 0;
      __syncthreads();
      HALO_NO_UNROLL for (int i = threadIdx.x % 4; i < lanes; i += span) {
        HALO_UNROLL for (int k = 0; k < kOwn; ++k) own[k] += spans[pixel * lanes + i][k];
      }
    }
    HALO_UNROLL for (int k = 0; k < kOwn; ++k)
      own[k] = rsqrtf(fmaxf(__fdividef(own[k], p.channels) + p.eps, p.floor * p.floor));
    HALO_UNROLL for (int item = 0; item < kItems; ++item)
      scales[item] = __shfl_sync(kFullWarp, own[item / 4], item % 4, 4);
  }

  template <bool kInBFloat, bool kOutBFloat>
  HALO_DEVICE static void process(const Params& p) {
    // A pixel takes whole quads of lanes. A spare lane acts as if it lay beyond the frame.
    const int lanes = (p.channels + 31) / 32 * 4, pixels = blockDim.x / lanes;
    const int pixel = threadIdx.x / lanes, lane = threadIdx.x - pixel * lanes;
    const bool spare = 8 * lane >= p.channels;
    const int channel = spare ? 0 : 8 * lane, first_column = spare ? p.out_width : pixel;
    const int y = source_of(int(blockIdx.y) - p.top, p.height, p.border);
    auto frame_of = [&](int item) { return kWinogradM == 1 ? blockIdx.z : item; };
    auto column_of = [&](int item) {
      const int run = kWinogradM == 1 ? blockIdx.x * kItems + item : blockIdx.x;
      return run * pixels + first_column;
    };

    Vector vectors[kItems];
    bool real[kItems];  // padding applies after the norm, so a zero must stay a zero
    HALO_UNROLL for (int item = 0; item < kItems; ++item) {
      int column = column_of(item);
      if constexpr (kWinogradM > 1) column += p.item_step * ((kWinogradM - 1) * column + item);
      const int x = source_of(column - p.left, p.width, p.border);
      const u64 frame = p.inputs[frame_of(item)];
      real[item] = (kWinogradM > 1 || frame) && x >= 0 && y >= 0 && column_of(item) < p.out_width;
      vectors[item] =
          load_vector(frame + (p.in_layout.offset(y, x) + 2 * channel), real[item] && frame);
    }

    float means[kItems], scales[kItems];
    HALO_UNROLL for (int item = 0; item < kItems; ++item) means[item] = 0, scales[item] = 1;
    if (p.kind == kRmsNorm) rms_scales<kInBFloat>(p, vectors, lanes, pixel, scales);

    HALO_UNROLL for (int quad = 0; quad < 2; ++quad) {
      const int first = channel + 4 * quad;
      float gain[4] = {1, 1, 1, 1}, shift[4] = {};
      if (p.gain) load_constants(reinterpret_cast<const float*>(p.gain) + first, gain);
      if (p.shift) load_constants(reinterpret_cast<const float*>(p.shift) + first, shift);
      if constexpr (kWinogradM > 1) {
        HALO_UNROLL for (int i = 0; i < 4; ++i) gain[i] *= 0.5f, shift[i] *= 0.5f;
      }
      if (p.kind == kGroupNorm) {
        if constexpr (kWinogradM == 1) {
          HALO_UNROLL for (int i = 0; i < 4; ++i) {
            const float2 stats = group_stats(p, blockIdx.z, first + i);
            gain[i] *= stats.y;
            shift[i] = fmaf(-stats.x, gain[i], shift[i]);
          }
        } else {  // the launcher sees to it that four channels never straddle two groups
          HALO_UNROLL for (int item = 0; item < kItems; ++item) {
            const float2 stats = group_stats(p, frame_of(item), first);
            means[item] = stats.x * stats.y, scales[item] = stats.y;
          }
        }
      }

      HALO_UNROLL for (int pair = 0; pair < 2; ++pair) {
        float values[kItems][2];
        HALO_UNROLL for (int item = 0; item < kItems; ++item) {
          unpack_pair<kInBFloat>(vectors[item].pair[2 * quad + pair], values[item][0],
                                 values[item][1]);
          HALO_UNROLL for (int i = 0; i < 2; ++i) {
            float value = fmaf(values[item][i], scales[item], -means[item]);
            value = fmaf(value, gain[2 * pair + i], shift[2 * pair + i]);
            values[item][i] =
                kWinogradM > 1 ? silu_of_double(value) : activate(value, p.slope, p.offset);
            // Only a tile's ends can lie in the padding while the rest of it does not.
            if (kWinogradM > 1 && item % (kItems - 1) == 0 && !real[item]) values[item][i] = 0;
          }
        }
        HALO_UNROLL for (int item = 0; item < kItems; ++item)
          vectors[item].pair[2 * quad + pair] =
              pack_pair<kOutBFloat>(transformed(p, values, item, 0),
                                    transformed(p, values, item, 1));
      }
    }

    HALO_UNROLL for (int item = 0; item < kItems; ++item) {
      const u64 frame = p.outputs[frame_of(item)];
      const u64 to = frame + (p.out_layout.offset(blockIdx.y, column_of(item)) + 2 * channel);
      const bool is_real = real[kWinogradM == 1 ? item : 1];
      store_vector(to, vectors[item], frame && is_real);
      store_vector(to, Vector{}, frame && !is_real && column_of(item) < p.out_width);
    }
  }

  HALO_DEVICE static float2 group_stats(const Params& p, int frame, int channel) {
    const int group = (channel + 0.5f) * p.groups_per_channel;
    return __ldg(reinterpret_cast<const float2*>(p.stats[frame]) + group);
  }

  // Row 0 of the transform reads only the even frames and the last row only the odd ones; the
  // rows between never read the first frame or the last. Row 3 sums in the order 2, 3, 1, 4:
  // at the points 1 and 2, equal values then cancel with no rounding in every row but that of 1.
  HALO_DEVICE static float transformed(const Params& p, const float (&values)[kItems][2],
                                       int row, int i) {
    if constexpr (kWinogradM == 1) return values[row][i];
    float sum = 0;
    HALO_UNROLL for (int turn = 0; turn < kItems; ++turn) {
      const bool outer = row == 0 || row == kItems - 1;
      const int f = !outer && row == 3 && turn > 0 && turn < 4 ? turn % 3 + 1 : turn;
      if (outer ? f % 2 == row % 2 : f > 0 && f < kItems - 1)
        sum = fmaf(p.transform[row][f], values[f][i], sum);
    }
    return sum;
  }

  HALO_DEVICE static void run(const Params& p) {
    const bool in_bfloat = p.in_layout.dtype == kBFloat;
    if (kWinogradM == 1 && p.out_layout.dtype == kBFloat)
      in_bfloat ? process<true, true>(p) : process<false, true>(p);
    else
      in_bfloat ? process<true, false>(p) : process<false, false>(p);
  }
};

}  // namespace halo
