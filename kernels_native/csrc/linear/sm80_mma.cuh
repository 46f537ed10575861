// The quantized GEMM on mma.sync and cp.async, within 99 KB of shared memory: int8 from sm_80,
// fp8 from sm_89.
//
// Eight warps each own 64 columns of a tile, and kFragments fragments of 16 rows. Operands are read
// one step ahead of the products, so a stage is free, and is refilled, before its last products are
// issued. The fp8 tile is narrower, since sm_90 and sm_100 emulate its product in more registers.
#pragma once
#include "linear/epilogue.cuh"
#include "ptx/sm80.cuh"

namespace halo {

template <int kPending>
HALO_DEVICE void wait_for_stage() {
  wait_for_copy_groups<kPending>();
  __syncthreads();
}

template <OperandType kOperands, int kColumns, int kDepth, int kStages, bool kIsSwiGlu>
struct LinearMma {
  using Params = LinearParams;
  static constexpr int kRows = 128;
  static constexpr int kThreads = 256, kMinBlocks = 1;
  static constexpr int kFragments = kColumns / 64, kWarpsDown = 8 / kFragments;
  static constexpr int kSteps = kDepth / 32, kPieces = kDepth / 16;
  static constexpr int kSweepRows = kThreads / kPieces;
  static constexpr int kInputBytes = kRows * kDepth, kStageBytes = (kRows + kColumns) * kDepth;
  static constexpr int kSharedBytes = kStages * kStageBytes;
  static_assert(kSteps % 2 == 0 && kSharedBytes <= 99 * 1024);
  static_assert(!kIsSwiGlu || kSweepRows == 32, "sweeps take turns between the two layers");
  static constexpr int kFactors = kIsSwiGlu ? 2 : 1;

  // Spreads the same 16-byte piece of eight neighbouring rows over all banks.
  HALO_DEVICE static u32 swizzled(int row, int piece) {
    return row * kDepth + (piece ^ (row / (8 / kPieces) % kPieces)) * 16;
  }

  // One thread's share of an operand's tile. Rows past the end repeat the last, and are not stored.
  template <int kTileRows>
  struct Source {
    u64 base;
    u32 offsets[kTileRows / kSweepRows];

    HALO_DEVICE Source(u64 matrix, i64 stride, int first, int rows)
        : base(matrix + first * stride) {
      HALO_UNROLL for (int i = 0; i < kTileRows / kSweepRows; ++i)
        offsets[i] =
            min(int(threadIdx.x / kPieces) + i * kSweepRows, rows - 1 - first) * u32(stride);
    }

    // Sweeps land kSpread apart. `shift` moves the source to another matrix of the same layout.
    template <int kSpread = 1>
    HALO_DEVICE void load(u32 to, int k, bool valid, u64 shift = 0) const {
      const u64 from = base + shift + u32(valid ? k : 0);
      HALO_UNROLL for (int i = 0; i < kTileRows / kSweepRows; ++i)
        copy_async_ahead(to + i * kSpread * kSweepRows * kDepth, from + offsets[i], valid);
    }
  };

  struct Fragments {
    u32 a[kFragments][4], b[4][4];
  };

  using Sum = typename SumOf<kOperands>::Type[kFragments][32];

  // Back and forth over the row fragments, so that each product shares an operand with the last.
  HALO_DEVICE static void multiply(const Fragments& f, Sum& sum) {
    HALO_UNROLL for (int octet = 0; octet < 8; ++octet) {
      const u32* b = f.b[octet / 2] + octet % 2 * 2;
      HALO_UNROLL for (int i = 0; i < kFragments; ++i) {
        const int fragment = octet % 2 ? kFragments - 1 - i : i;
        mma_bytes(sum[fragment] + 4 * octet, f.a[fragment], b[0], b[1]);
      }
    }
  }

  HALO_DEVICE static void run(const Params& p) {
    extern __shared__ __align__(128) u8 shared[];
    const u32 base = shared_address(shared);
    const LinearTile tile(p, blockIdx.x);
    const int top = tile.row * kRows, left = tile.column * (kColumns / kFactors);
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int warp_row = warp % kWarpsDown * kFragments * 16, warp_column = warp / kWarpsDown * 64;

    const Source<kRows> input(p.input, p.input_stride, top, p.rows);
    const Source<kColumns / kFactors> weight(p.weight, p.weight_stride, left, p.columns);
    const u32 to = base + swizzled(threadIdx.x / kPieces, threadIdx.x % kPieces);
    int next_k = threadIdx.x % kPieces * 16;
    auto fill = [&](u32 stage) {
      input.load(to + stage, next_k, next_k < p.depth);
      HALO_UNROLL for (int factor = 0; factor < kFactors; ++factor)
        weight.template load<kFactors>(to + stage + kInputBytes + factor * kSweepRows * kDepth,
                                       next_k, next_k < p.depth, factor * (p.up_weight - p.weight));
      commit_copy_group();
      next_k += kDepth;
    };

    const u32 a_offset = swizzled(warp_row + lane % 16, lane / 16);
    const u32 b_offset =
        kInputBytes + swizzled(warp_column + lane / 16 * 8 + lane % 8, lane / 8 % 2);
    auto read = [&](u32 stage, int step, Fragments& f) {
      HALO_UNROLL for (int i = 0; i < 4; ++i) {
        if (i < kFragments)
          load_matrices(base + stage + (a_offset ^ 32 * step) + i * 16 * kDepth, f.a[i]);
        load_matrices(base + stage + (b_offset ^ 32 * step) + i * 16 * kDepth, f.b[i]);
      }
    };

    Sum sum = {};
    Fragments operands[2];
    HALO_UNROLL for (int i = 0; i < kStages; ++i) fill(i * kStageBytes);
    wait_for_stage<kStages - 1>();
    u32 stage = 0;
    read(stage, 0, operands[0]);
    HALO_NO_UNROLL for (int k = 0; k < p.depth; k += kDepth) {
      HALO_UNROLL for (int step = 0; step < kSteps; ++step) {
        const u32 current = stage;
        if (step == kSteps - 1) {
          wait_for_stage<kStages - 2>();
          stage = stage == (kStages - 1) * kStageBytes ? 0 : stage + kStageBytes;
        }
        read(stage, (step + 1) % kSteps, operands[(step + 1) % 2]);
        if (step == kSteps - 1) fill(current);
        multiply(operands[step % 2], sum);
      }
    }

    // The column table takes the place of the first stage.
    const int row = top + warp_row + lane / 4;
    float row_scales[kFragments][2];
    HALO_UNROLL for (int i = 0; i < 2 * kFragments; ++i)
      row_scales[i / 2][i % 2] = load_row_scale<true>(p, row + 8 * i);
    const ColumnPair pair = load_table_entry<true, kIsSwiGlu, 64>(p, left, threadIdx.x % (kColumns / 2));
    ColumnPair* table = reinterpret_cast<ColumnPair*>(shared);
    wait_for_stage<0>();
    if (threadIdx.x < kColumns / 2) table[threadIdx.x] = pair;
    __syncthreads();
    with_dtype(p.out_dtype, [&](auto dtype) {
      HALO_UNROLL for (int fragment = 0; fragment < kFragments; ++fragment)
        store_results<decltype(dtype)::value, kIsSwiGlu, 64>(
            p, sum[fragment], table + warp_column / 2, row_scales[fragment], row + 16 * fragment,
            left + warp_column / kFactors);
    });
  }
};

}  // namespace halo
