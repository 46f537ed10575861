// A SwiGLU feed-forward of width 256 with its norm and residual, on mma.sync.
//
// A warp keeps 16 normalised tokens and their outputs' sums in registers. The three matrices pass
// through a ring, kUnits hidden units a stage, and each 16 hidden values go from the sums of one
// product to the operands of the next without leaving their thread.
#pragma once
#include "elements.cuh"
#include "ptx/sm80.cuh"

namespace halo {

struct NarrowFeedForwardParams {
  u64 x, gate, up, down;
  i64 x_stride;  // strides are of rows, in bytes
  i32 gate_stride, up_stride, down_stride;
  i32 tokens, hidden, dtype;
  enum Which { kGain, kScale, kShift };
  u64 vectors[3];  // zero stands for zeros
  i32 vector_dtypes[3];
  float eps;

  HALO_DEVICE float at(Which which, int channel) const {
    return vectors[which] ? load_element(vectors[which], channel, vector_dtypes[which]) : 0;
  }
};

template <int kWarps, int kUnits, int kStages, int kBlocks>
struct NarrowFeedForwardMma {
  using Params = NarrowFeedForwardParams;
  static constexpr int kThreads = 32 * kWarps, kMinBlocks = kBlocks;
  static constexpr int kWidth = 256, kTokens = 16 * kWarps, kHiddenStep = kUnits;

  // A stage is rows of gate, the same rows of up, and those columns of down.
  static constexpr int kRowBytes = 2 * kWidth, kDownChunks = kUnits / 8;
  static constexpr int kMatrixBytes = kUnits * kRowBytes, kStageBytes = 3 * kMatrixBytes;
  static constexpr int kRingBytes = kStages * kStageBytes;
  static constexpr int kSharedBytes = kRingBytes + kWidth * sizeof(float2);

  using Tokens = u32[kWidth / 16][4];
  using Sums = float[kWidth / 8][4];

  // Of a 16-byte chunk, swizzled so that eight rows of it share no bank.
  HALO_DEVICE static u32 place(int row, int chunk) {
    return row * kRowBytes + 16 * (chunk ^ row % 8);
  }
  HALO_DEVICE static u32 down_place(int row, int chunk) {
    return 2 * kMatrixBytes + 16 * (row * kDownChunks + (chunk ^ row % 8 * kDownChunks / 8));
  }

  // Down's rows are reordered in each 32, so that a thread's sums are of eight adjacent channels.
  HALO_DEVICE static int down_channel(int row) {
    return (row & ~30) | (row & 6) << 2 | (row & 24) >> 2;
  }

  HALO_DEVICE static void fetch(const Params& p, int unit, u32 stage) {
    const bool valid = unit < p.hidden;
    const int thread = fresh_thread_index();
    const int row = thread / 32, chunk = thread % 32;
    const u32 gate = (unit + row) * p.gate_stride + 16 * chunk;
    const u32 up = (unit + row) * p.up_stride + 16 * chunk;
    HALO_UNROLL for (int i = 0; i < kUnits; i += kWarps) {
      const u32 to = stage + place(row + i % 8, chunk) + i / 8 * 8 * kRowBytes;
      copy_async(to, p.gate + (gate + i * p.gate_stride), valid);
      copy_async(to + kMatrixBytes, p.up + (up + i * p.up_stride), valid);
    }
    const int down_row = thread / kDownChunks, down_chunk = thread % kDownChunks;
    static_assert(kThreads / kDownChunks % 32 == 0);
    const u32 down = down_channel(down_row) * p.down_stride + 2 * unit + 16 * down_chunk;
    HALO_UNROLL for (int i = 0; i < kWidth; i += kThreads / kDownChunks)
      copy_async(stage + down_place(down_row, down_chunk) + i * 2 * kUnits,
                 p.down + (down + i * p.down_stride), valid);
  }

  // One of the two tokens that this thread has a part of, or zero if there is no such token.
  HALO_DEVICE static u64 token_address(const Params& p, int thread, int own) {
    const int token = blockIdx.x * kTokens + thread / 32 * 16 + thread % 32 / 4 + 8 * own;
    return token < p.tokens ? p.x + token * p.x_stride : 0;
  }

  // `affine`: each channel's factor and addend.
  template <bool kIsBFloat>
  HALO_DEVICE static void normalise(const Params& p, float2* affine, Tokens& tokens) {
    const int quad_lane = threadIdx.x % 4;
    HALO_UNROLL for (int own = 0; own < 2; ++own) {
      const u32* x = reinterpret_cast<const u32*>(token_address(p, threadIdx.x, own));
      HALO_UNROLL for (int i = 0; i < kWidth / 8; ++i)
        tokens[i / 2][i % 2 * 2 + own] = x ? x[4 * i + quad_lane] : 0;
    }
    for (int i = threadIdx.x; i < kWidth; i += kThreads)
      affine[i] = make_float2(p.at(Params::kGain, i) * (1 + p.at(Params::kScale, i)),
                              p.at(Params::kShift, i));
    __syncthreads();

    HALO_UNROLL for (int own = 0; own < 2; ++own) {
      float squares = 0, low, high;
      HALO_UNROLL for (int i = 0; i < kWidth / 8; ++i) {
        unpack_pair<kIsBFloat>(tokens[i / 2][i % 2 * 2 + own], low, high);
        squares = fmaf(low, low, fmaf(high, high, squares));
      }
      squares += __shfl_xor_sync(kFullWarp, squares, 1);
      squares += __shfl_xor_sync(kFullWarp, squares, 2);
      const float inverse = rsqrtf(squares / kWidth + p.eps);
      HALO_UNROLL for (int i = 0; i < kWidth / 8; ++i) {
        u32& pair = tokens[i / 2][i % 2 * 2 + own];
        const float4 by = reinterpret_cast<const float4*>(affine)[4 * i + quad_lane];
        unpack_pair<kIsBFloat>(pair, low, high);
        pair = pack_pair<kIsBFloat>(fmaf(low * inverse, by.x, by.y),
                                    fmaf(high * inverse, by.z, by.w));
      }
    }
  }

  HALO_DEVICE static float swiglu(float gate, float up) {
    constexpr float kLog2E = 1.44269504f;
    return gate * rcp_approx(1 + exp2_approx(-kLog2E * gate)) * up;
  }

  template <bool kIsBFloat>
  HALO_DEVICE static void multiply(float (&d)[4], const u32 (&a)[4], const u32* b) {
    mma_float<kIsBFloat>(d[0], d[1], d[2], d[3], a, b[0], b[1]);
  }

  // `rows`: this lane's row of the first ldmatrix. Other chunks differ from it by an exclusive or.
  template <bool kIsBFloat>
  HALO_DEVICE static void expand(const Tokens& tokens, u32 rows, u32 (&hidden)[4]) {
    float gate[2][4] = {}, up[2][4] = {};
    HALO_UNROLL for (int k = 0; k < kWidth / 16; ++k) {
      const u32 address = (rows ^ k % 4 * 32) + k / 4 * 128;
      u32 gate_weights[4], up_weights[4];
      load_matrices(address, gate_weights);
      load_matrices(address + kMatrixBytes, up_weights);
      HALO_UNROLL for (int n = 0; n < 2; ++n) {
        multiply<kIsBFloat>(gate[n], tokens[k], gate_weights + 2 * n);
        multiply<kIsBFloat>(up[n], tokens[k], up_weights + 2 * n);
      }
    }
    HALO_UNROLL for (int i = 0; i < 4; ++i) {
      const int n = i / 2, at = i % 2 * 2;
      hidden[i] = pack_pair<kIsBFloat>(swiglu(gate[n][at], up[n][at]),
                                       swiglu(gate[n][at + 1], up[n][at + 1]));
    }
  }

  template <bool kIsBFloat>
  HALO_DEVICE static void contract(const u32 (&hidden)[4], u32 rows, Sums& sums) {
    HALO_UNROLL for (int n = 0; n < kWidth / 8; n += 2) {
      u32 weights[4];
      load_matrices(rows + n * 16 * kUnits, weights);
      multiply<kIsBFloat>(sums[n], hidden, weights);
      multiply<kIsBFloat>(sums[n + 1], hidden, weights + 2);
    }
  }

  template <bool kIsBFloat>
  HALO_DEVICE static void add_to_stream(const Params& p, const Sums& sums) {
    // By way of a neighbour, or ptxas would hold the addresses from `normalise` on, and spill them.
    const u32 thread = __shfl_xor_sync(kFullWarp, threadIdx.x, 1) ^ 1;
    HALO_UNROLL for (int own = 0; own < 2; ++own) {
      const u64 token = token_address(p, thread, own);
      if (!token) continue;
      Vector* x = reinterpret_cast<Vector*>(token) + thread % 4;
      Vector vectors[kWidth / 32];
      HALO_UNROLL for (int i = 0; i < kWidth / 32; ++i) vectors[i] = x[4 * i];
      HALO_UNROLL for (int i = 0; i < kWidth / 32; ++i) {
        HALO_UNROLL for (int j = 0; j < 4; ++j) {
          const float* pair = &sums[4 * i + j][2 * own];
          float low, high;
          unpack_pair<kIsBFloat>(vectors[i].pair[j], low, high);
          vectors[i].pair[j] = pack_pair<kIsBFloat>(low + pair[0], high + pair[1]);
        }
        x[4 * i] = vectors[i];
      }
    }
  }

  template <bool kIsBFloat>
  HALO_DEVICE static void compute(const Params& p, u8* shared) {
    const u32 ring = shared_address(shared);
    HALO_UNROLL for (int stage = 0; stage < kStages - 1; ++stage) {
      fetch(p, stage * kUnits, ring + stage * kStageBytes);
      commit_copy_group();
    }
    Tokens tokens;
    normalise<kIsBFloat>(p, reinterpret_cast<float2*>(shared + kRingBytes), tokens);

    const int lane = threadIdx.x % 32, row = lane % 8 + lane / 16 * 8, chunk = lane / 8 % 2;
    const u32 rows = ring + place(row, chunk), down_rows = ring + down_place(row, chunk);
    Sums sums = {};
    u32 stage = 0, free_stage = kRingBytes - kStageBytes;
    int unit = 0;
    HALO_NO_UNROLL do {
      wait_for_copy_groups<kStages - 2>();
      __syncthreads();
      u32 hidden[kUnits / 16][4];
      HALO_UNROLL for (int i = 0; i < kUnits / 16; ++i) {
        expand<kIsBFloat>(tokens, rows + stage + i * 16 * kRowBytes, hidden[i]);
        // Here, and not at the barrier, so that issuing the copies hides among products.
        if (i == 0) {
          fetch(p, unit + (kStages - 1) * kUnits, ring + free_stage);
          commit_copy_group();
        }
      }
      HALO_UNROLL for (int i = 0; i < kUnits / 16; ++i)
        contract<kIsBFloat>(hidden[i], (down_rows + stage) ^ 32 * i, sums);
      free_stage = stage;
      stage = stage + kStageBytes == kRingBytes ? 0 : stage + kStageBytes;
      unit += kUnits;
    } while (unit < p.hidden);
    wait_for_copies();
    add_to_stream<kIsBFloat>(p, sums);
  }

  HALO_DEVICE static void run(const Params& p) {
    extern __shared__ __align__(128) u8 shared[];
    p.dtype == kBFloat ? compute<true>(p, shared) : compute<false>(p, shared);
  }
};

}  // namespace halo
