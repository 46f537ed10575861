// The first kernel of 8-bit attention, which fills each head's HeadSurvey.
//
// The values' range must be exact, so all of them are read, a run to a block. Any mean and any
// gains give the same softmax, so one more block takes those from a sample.
#pragma once
#include "attention/int8_codes.cuh"

namespace halo {

struct Int8Survey {
  using Params = Int8AttentionParams;
  static constexpr int kThreads = 512, kMinBlocks = 2;
  static constexpr int kRows = kThreads / 16;  // read at once, by 16 threads each
  static constexpr u32 kSamples = 512, kJitter = 317, kSignHash = 0x9e3779b1u;
  using Table = float[kRows][kHeadWidth];

  // Calls visit(value, i) for this thread's eight channels of each token(n), for n below `count`
  // and up to a whole number of rounds.
  template <class Token, class Visit>
  HALO_DEVICE static void read(const Params& p, const HeadTensor& x, u32 count, Token token,
                               Visit visit) {
    constexpr int kInFlight = 4;
    const u64 start = x.row(blockIdx.z, 0, blockIdx.y) + threadIdx.x % 16 * 16;
    HALO_NO_UNROLL for (u32 done = 0; done < count; done += kInFlight * kRows) {
      Vector vectors[kInFlight];
      HALO_UNROLL for (int j = 0; j < kInFlight; ++j) {
        const u32 own = token(done + j * kRows + threadIdx.x / 16);
        vectors[j] = load_vector(start + own * x.token_stride, true);
      }
      HALO_UNROLL for (int j = 0; j < kInFlight; ++j) {
        float values[8];
        unpack(vectors[j], p.dtype, values);
        HALO_UNROLL for (int i = 0; i < 8; ++i) visit(values[i], i);
      }
    }
  }

  // Combines all threads' results for channel threadIdx.x % 128.
  template <class Combine>
  HALO_DEVICE static float reduce(Table& table, const float (&own)[8], Combine combine) {
    __syncthreads();
    HALO_UNROLL for (int i = 0; i < 8; ++i)
      table[threadIdx.x / 16][threadIdx.x % 16 * 8 + i] = own[i];
    __syncthreads();
    float result = table[0][threadIdx.x % kHeadWidth];
    HALO_UNROLL for (int row = 1; row < kRows; ++row)
      result = combine(result, table[row][threadIdx.x % kHeadWidth]);
    return result;
  }

  HALO_DEVICE static void find_range(const Params& p, Table& table, ChannelRange& range) {
    const int length = (p.keys + HeadSurvey::kParts - 1) / HeadSurvey::kParts;
    float low[8] = {}, high[8] = {};
    // A run may read on into the next, which changes no maximum of them all.
    auto token = [&](u32 n) { return min(blockIdx.x * length + n, u32(p.keys - 1)); };
    read(p, p.v, length, token, [&](float value, int i) {
      low[i] = fminf(low[i], value), high[i] = max_or_nan(high[i], value);
    });
    const float lowest = reduce(table, low, [](float a, float b) { return fminf(a, b); });
    const float highest = reduce(table, high, [](float a, float b) { return max_or_nan(a, b); });
    if (threadIdx.x < kHeadWidth)
      range.low[threadIdx.x] = lowest, range.high[threadIdx.x] = highest;
  }

  // The mean of term(value, i) over one token of each of 512 runs, for channel threadIdx.x % 128.
  // The token's place in its run varies, so that the sample does not follow a picture's columns.
  template <class Term>
  HALO_DEVICE static float sample(const Params& p, const HeadTensor& x, int tokens, Table& table,
                                  Term term) {
    float sums[8] = {};
    auto token = [&](u32 run) {
      return u64(run * kSamples + run * kJitter % kSamples) * u32(tokens) / (kSamples * kSamples);
    };
    // One query that is not finite must not spoil the others.
    read(p, x, kSamples, token,
         [&](float value, int i) { sums[i] += value - value == 0 ? term(value, i) : 0; });
    return reduce(table, sums, [](float a, float b) { return a + b; }) / kSamples;
  }

  // A channel that the sample found nearly empty may not be so elsewhere.
  HALO_DEVICE static float at_least_typical(float size, float (&by_channel)[kHeadWidth]) {
    if (threadIdx.x < kHeadWidth) by_channel[threadIdx.x] = size;
    __syncthreads();
    float total = 0;
    HALO_UNROLL for (int i = 0; i < kHeadWidth; ++i) total += by_channel[i];
    return fmaxf(fmaxf(size, total / (4 * kHeadWidth)), 1e-12f);
  }

  HALO_DEVICE static void balance(const Params& p, Table& table, HeadSurvey& survey) {
    __shared__ float by_channel[kHeadWidth];
    const u32 channel = threadIdx.x;
    const float mean = sample(p, p.k, p.keys, table, [](float x, int) { return x; });
    if (channel < kHeadWidth) by_channel[channel] = mean;
    __syncthreads();
    const float* means = by_channel + threadIdx.x % 16 * 8;
    auto deviation = [&](float x, int i) { return fabsf(x - means[i]); };
    const float key_size = at_least_typical(sample(p, p.k, p.keys, table, deviation), by_channel);
    auto size = [](float x, int) { return fabsf(x); };
    const float query_size = at_least_typical(sample(p, p.q, p.queries, table, size), by_channel);
    // With mixed signs, the rotation does not gather a regular pattern into one channel.
    const float sign = channel * channel * channel * kSignHash >> 31 ? -1 : 1;
    const float gain = sign * rsqrtf(query_size * rcp_approx(key_size));
    if (channel < kHeadWidth) {
      survey.key_mean[channel] = mean;
      survey.key_gain[channel] = rcp_approx(gain);
      survey.query_gain[channel] = gain * p.log2_scale / kHeadWidth;
    }
  }

  HALO_DEVICE static void run(const Params& p) {
    __shared__ Table table;
    HeadSurvey& survey = p.surveys[blockIdx.z * p.heads + blockIdx.y];
    if (blockIdx.x == HeadSurvey::kParts) balance(p, table, survey);
    else find_range(p, table, survey.parts[blockIdx.x]);
  }
};

}  // namespace halo
