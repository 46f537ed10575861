// The second kernel of 8-bit attention: a block makes one CodeTile, with a quad to each key.
//
// Rank 32 * lane + 4 * word + byte is the key whose weight a quad's lane holds in that byte of that
// word. The rows of the keys follow wgmma's layout of results, and the columns of the values its
// layout of operands, so scores become weights without leaving their thread.
#pragma once
#include "attention/int8_codes.cuh"

namespace halo {

struct Int8Encode {
  using Params = Int8AttentionParams;
  static constexpr int kThreads = 4 * kTileKeys, kMinBlocks = 2;
  static constexpr u32 kSizeBits = ~u32(kTileKeys - 1);

  struct alignas(16) Shared {
    // A size's high bits over its key's index, so that no two are equal. Padding has no size.
    u32 by_key[kTileKeys], by_rank[kTileKeys];
    float factor[kHeadWidth], zero[kHeadWidth];  // from a value to its code
  };

  // Zero gets a code, so that x and -x round alike. Otherwise the errors of 16-bit values have a
  // mean, which is large beside the average of many keys.
  HALO_DEVICE static void choose_steps(HeadSurvey& survey, Shared& shared) {
    const u32 channel = threadIdx.x;
    float low = survey.parts[0].low[channel], high = survey.parts[0].high[channel];
    HALO_UNROLL for (int i = 1; i < HeadSurvey::kParts; ++i) {
      low = fminf(low, survey.parts[i].low[channel]);
      high = max_or_nan(high, survey.parts[i].high[channel]);
    }
    const float step = max_or_nan((high - low) * (1.f / 254), QuarterRow::kSmallest);
    const float factor = rcp_approx(step), zero = rintf(-low * factor);
    shared.factor[channel] = factor, shared.zero[channel] = zero;
    if (blockIdx.x == 0) survey.value_step[channel] = step, survey.value_zero[channel] = zero;
  }

  HALO_DEVICE static u32 rank_of(u32 entry, u32 lane, const Shared& shared) {
    u32 rank = 0;
    HALO_UNROLL for (int i = 0; i < kTileKeys / 16; ++i) {
      const Vector others = reinterpret_cast<const Vector*>(shared.by_key)[4 * i + lane];
      HALO_UNROLL for (int j = 0; j < 4; ++j) rank += others.pair[j] > entry;
    }
    rank += __shfl_xor_sync(kFullWarp, rank, 1);
    return rank + __shfl_xor_sync(kFullWarp, rank, 2);
  }

  HALO_DEVICE static void encode_keys(const Params& p, const HeadSurvey& survey, int first,
                                      int count, Shared& shared, CodeTile& tile) {
    const u32 key = threadIdx.x / 4, lane = threadIdx.x % 4;
    const bool valid = key < count;
    QuarterRow row(p.k.row(blockIdx.z, first + key, blockIdx.y), p.dtype, lane, valid);
    row.apply(survey.key_mean, lane, [](float x, float mean) { return x - mean; });
    row.apply(survey.key_gain, lane, [](float x, float gain) { return x * gain; });
    const u32 size = __float_as_uint(row.rotate(lane));
    const u32 entry = (valid ? size & kSizeBits : 0) | key;
    if (lane == 0) shared.by_key[key] = entry;
    __syncthreads();
    const u32 rank = rank_of(entry, lane, shared);
    if (lane == 0) shared.by_rank[rank] = entry;
    __syncthreads();

    const float largest = __uint_as_float(shared.by_rank[rank / 32 * 32] & kSizeBits);
    const float factor = valid ? 127 * rcp_approx(largest) : 0;
    const u32 place = rank % 32 / 4 * 16 + rank % 4 / 2 * 8 + rank / 32 * 2 + rank % 2;
    HALO_UNROLL for (int half = 0; half < 2; ++half)
      *reinterpret_cast<Vector*>(tile.keys + swizzled(place, lane + 4 * half)) =
          row.codes(half, factor);
    if (rank % 32 == 31 && lane == 0) {
      const u32 last = rank == kTileKeys - 1 ? 1 - (kTileKeys - count) : 1;
      tile.lanes[rank / 32] = {largest * (1.f / 127), last << 24 | 0x010101};
    }
  }

  // A thread takes eight channels of the four keys of one word.
  HALO_DEVICE static void encode_values(const Params& p, int first, int count, const Shared& shared,
                                        CodeTile& tile) {
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x / 4 % 4;
    const u32 word = warp % 4 * 2 + threadIdx.x / 16 % 2;
    const u32 channel = warp / 4 * 32 + threadIdx.x % 4 * 8, rank = 32 * lane + 4 * word;
    Vector vectors[4];
    HALO_UNROLL for (int i = 0; i < 4; ++i) {
      const int key = first + shared.by_rank[rank + i] % kTileKeys;
      const u64 row = p.v.row(blockIdx.z, key, blockIdx.y);
      vectors[i] = load_vector(row + 2 * channel, rank + i < count);
    }
    float values[4][8];
    HALO_UNROLL for (int i = 0; i < 4; ++i) unpack(vectors[i], p.dtype, values[i]);
    HALO_UNROLL for (int j = 0; j < 8; ++j) {
      const float factor = shared.factor[channel + j], zero = shared.zero[channel + j];
      auto code = [&](int i) {
        return rank + i < count ? rintf(values[i][j] * factor) + zero : 0;
      };
      *reinterpret_cast<u32*>(tile.values + swizzled(channel + j, word) + 4 * lane) =
          pack_bytes<false>(code(0), code(1), code(2), code(3));
    }
  }

  HALO_DEVICE static void run(const Params& p) {
    __shared__ Shared shared;
    const u32 head = blockIdx.z * p.heads + blockIdx.y;
    const int first = blockIdx.x * kTileKeys, count = min(p.keys - first, kTileKeys);
    CodeTile& tile = p.tiles[u64(head) * p.key_tiles + blockIdx.x];
    // The values are read last, once their order is known.
    if (threadIdx.x / 4 < count)
      prefetch_l2(p.v.row(blockIdx.z, first + threadIdx.x / 4, blockIdx.y) + threadIdx.x % 4 * 64);
    if (threadIdx.x < kHeadWidth) choose_steps(p.surveys[head], shared);
    encode_keys(p, p.surveys[head], first, count, shared, tile);
    encode_values(p, first, count, shared, tile);
  }
};

}  // namespace halo
