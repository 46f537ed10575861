// The end of a convolution tile, for both back ends: scale, bias, residual, statistics, store.
//
// A warp holds kFragments fragments of 16 pixels in the tensor cores' accumulator layout: a thread
// has two pixels of each. Packing permutes the output channels so that the thread's eight
// values of every 32 are neighbours in memory, and leave as one 16-byte store.
#pragma once
#include "conv/params.cuh"
#include "ptx/math.cuh"

namespace halo {

// kFragmentRows: rows from one fragment to the next. kPairRows, kPairColumns: from a thread's
// first pixel of one to its second. kHasEdges: whether the bias may differ on a frame's edge.
template <int kChannels, int kFragments, int kFragmentRows, int kPairRows, int kPairColumns,
          bool kHasEdges, int kTileChannels = kChannels>
struct ConvEpilogue {
  static constexpr int kGroups = kChannels / 32;
  static constexpr int kPixels = 2 * kFragments;
  static constexpr int kSize = kFragments * kChannels / 2;

  int thread;
  int y, x;     // the thread's first pixel
  int channel;  // the tile's first channel
  int slot;     // the warp's place among a frame's partial statistics
  int fragments = kFragments;  // that hold sums

  HALO_DEVICE static constexpr int row(int pixel) {
    return pixel / 2 * kFragmentRows + pixel % 2 * kPairRows;
  }
  HALO_DEVICE static constexpr int column(int pixel) { return pixel % 2 * kPairColumns; }

  HALO_DEVICE bool inside(const ConvParams& p, int pixel) const {
    return pixel / 2 < fragments && y + row(pixel) < p.height && x + column(pixel) < p.width;
  }

  // Starts a frame's residual on its way to L2, while the tensor cores still have work.
  HALO_DEVICE void prefetch(const ConvParams& p, u64 residual) const {
    if (!residual) return;
    HALO_UNROLL for (int group = 0; group < kGroups; group += 4) {
      const int first = channel + 32 * (group + thread % 4);
      if (first >= min(p.channels, channel + kChannels)) continue;
      HALO_UNROLL for (int pixel = 0; pixel < kPixels; ++pixel) {
        const u64 address = residual + p.residual.offset(y + row(pixel), x + column(pixel));
        if (inside(p, pixel)) prefetch_l2(address + 2 * first);
      }
    }
  }

  // The accumulator of a pixel's i-th channel in a group of 32.
  HALO_DEVICE static constexpr int at(int group, int pixel, int i) {
    return pixel / 2 * (kChannels / 2) + 16 * group + i / 2 * 4 + pixel % 2 * 2 + i % 2;
  }

  // `locate` makes the thread's epilogue. With `few_registers` left by the other accumulators,
  // one group goes first to free some, and each step works out its addresses anew.
  template <class Locate>
  HALO_DEVICE static void store(const ConvParams& p, const ConvJob& job, int frame,
                                bool few_registers, Locate locate, float (&sum)[kSize]) {
    if (!job.out[frame]) return;
    if constexpr (kGroups > 1) {
      if (few_registers) {
        store_groups<0, 1>(p, job, frame, locate, sum);
        return store_groups<1, kGroups>(p, job, frame, locate, sum);
      }
    }
    const ConvEpilogue located = locate();
    store_groups<0, kGroups>(p, job, frame, [&] { return located; }, sum);
  }

  // Each step runs straight through the groups, under one branch: a lone warp on its scheduler
  // needs that many independent instructions to get through quickly.
  template <int kFrom, int kTo, class Locate>
  HALO_DEVICE static void store_groups(const ConvParams& p, const ConvJob& job, int frame,
                                       Locate locate, float (&sum)[kSize]) {
    locate().template apply_affine<kFrom, kTo>(p, job, sum);
    if (job.residual[frame])
      locate().template add_residual<kFrom, kTo>(p, job.residual[frame], sum);
    if (p.stats_pitch) locate().template measure<kFrom, kTo>(p, job.stats[frame], sum);
    if (p.out.dtype == kBFloat)
      locate().template write<kFrom, kTo, true>(p, job.out[frame], sum);
    else
      locate().template write<kFrom, kTo, false>(p, job.out[frame], sum);
  }

  HALO_DEVICE int first_channel() const { return channel + thread % 4 * 8; }

  HALO_DEVICE bool in_frame(const ConvParams& p, int group, int pixel) const {
    return inside(p, pixel) && first_channel() + 32 * group < p.channels;
  }

  HALO_DEVICE u64 address(u64 frame, const FrameLayout& layout, int group, int pixel) const {
    return frame + layout.offset(y, x) + 2 * first_channel() +
           layout.offset(row(pixel), column(pixel)) + 64 * group;
  }

  template <int kFrom, int kTo>
  HALO_DEVICE void apply_affine(const ConvParams& p, const ConvJob& job,
                                float (&sum)[kSize]) const {
    const int pitch = kTileChannels * p.channel_tiles;
    const float* affine = reinterpret_cast<const float*>(job.affine) + first_channel();
    HALO_UNROLL for (int quad = 2 * kFrom; quad < 2 * kTo; ++quad) {
      float scale[4], bias[4];
      load_constants(affine + quad / 2 * 32 + quad % 2 * 4, scale);
      load_constants(affine + pitch + quad / 2 * 32 + quad % 2 * 4, bias);
      HALO_UNROLL for (int pixel = 0; pixel < kPixels; ++pixel) {
        HALO_UNROLL for (int i = 0; i < 4; ++i) {
          float& value = sum[at(quad / 2, pixel, quad % 2 * 4 + i)];
          value = fmaf(value, scale[i], bias[i]);
        }
      }
    }
    if constexpr (kHasEdges) {
      if (job.edge_x < 0) return;
      HALO_UNROLL for (int pixel = 0; pixel < kPixels; ++pixel) {
        const int edge = (y + row(pixel) == job.edge_y) + 2 * (x + column(pixel) == job.edge_x);
        if (!edge) continue;
        HALO_UNROLL for (int i = 8 * kFrom; i < 8 * kTo; ++i)
          sum[at(i / 8, pixel, i % 8)] += affine[(1 + edge) * pitch + i / 8 * 32 + i % 8];
      }
    }
  }

  template <int kFrom, int kTo, bool kIsBFloat>
  HALO_DEVICE static void add_vectors(const Vector (&vectors)[kGroups][kPixels],
                                      float (&sum)[kSize]) {
    HALO_UNROLL for (int group = kFrom; group < kTo; ++group) {
      HALO_UNROLL for (int pixel = 0; pixel < kPixels; ++pixel) {
        HALO_UNROLL for (int i = 0; i < 8; i += 2) {
          float low, high;
          unpack_pair<kIsBFloat>(vectors[group][pixel].pair[i / 2], low, high);
          sum[at(group, pixel, i)] += low;
          sum[at(group, pixel, i + 1)] += high;
        }
      }
    }
  }

  template <int kFrom, int kTo>
  HALO_DEVICE void add_residual(const ConvParams& p, u64 frame, float (&sum)[kSize]) const {
    Vector vectors[kGroups][kPixels];
    HALO_UNROLL for (int pixel = 0; pixel < kPixels; ++pixel) {
      HALO_UNROLL for (int group = kFrom; group < kTo; ++group)
        vectors[group][pixel] =
            load_vector(address(frame, p.residual, group, pixel), in_frame(p, group, pixel));
    }
    if (p.residual.dtype == kBFloat)
      add_vectors<kFrom, kTo, true>(vectors, sum);
    else
      add_vectors<kFrom, kTo, false>(vectors, sum);
  }

  template <int kFrom, int kTo, bool kIsBFloat>
  HALO_DEVICE void write(const ConvParams& p, u64 frame, const float (&sum)[kSize]) const {
    HALO_UNROLL for (int pixel = 0; pixel < kPixels; ++pixel) {
      HALO_UNROLL for (int group = kFrom; group < kTo; ++group) {
        Vector vector;
        HALO_UNROLL for (int i = 0; i < 8; i += 2)
          vector.pair[i / 2] =
              pack_pair<kIsBFloat>(sum[at(group, pixel, i)], sum[at(group, pixel, i + 1)]);
        store_vector(address(frame, p.out, group, pixel), vector, in_frame(p, group, pixel));
      }
    }
  }

  template <int kFrom, int kTo>
  HALO_DEVICE void measure(const ConvParams& p, u64 stats, const float (&sum)[kSize]) const {
    HALO_UNROLL for (int group = kFrom; group < kTo; ++group) {
      float moments[4] = {};
      HALO_UNROLL for (int pixel = 0; pixel < kPixels; ++pixel) {
        HALO_UNROLL for (int i = 0; i < 8; ++i) {
          const float value = sum[at(group, pixel, i)];
          if (!inside(p, pixel)) continue;
          moments[i / 4 * 2] += value;
          moments[i / 4 * 2 + 1] = fmaf(value, value, moments[i / 4 * 2 + 1]);
        }
      }
      const u32 first = first_channel() + 32 * group;
      store_moments(p, stats, first / 4, first < p.channels, moments);
    }
  }

  // Writes the warp's sum and sum of squares for two units of four channels, in the layout that
  // norm/stats.cuh finishes. Each exchange halves what a lane carries.
  HALO_DEVICE void store_moments(const ConvParams& p, u64 stats, u32 unit, bool exists,
                                 const float (&moments)[4]) const {
    const bool second = thread & 16, square = thread & 8;
    float pair[2];
    HALO_UNROLL for (int i = 0; i < 2; ++i) {
      const float given = second ? moments[i] : moments[2 + i];
      pair[i] = (second ? moments[2 + i] : moments[i]) + __shfl_xor_sync(kFullWarp, given, 16);
    }
    float total = (square ? pair[1] : pair[0]) +
                  __shfl_xor_sync(kFullWarp, square ? pair[0] : pair[1], 8);
    total += __shfl_xor_sync(kFullWarp, total, 4);
    if (exists && !(thread & 4))
      reinterpret_cast<float*>(stats)[(i64(unit + second) * p.stats_pitch + slot) * 2 + square] =
          total;
  }
};

}  // namespace halo
