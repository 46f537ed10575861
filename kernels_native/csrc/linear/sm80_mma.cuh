// The quantized GEMM on mma.sync and cp.async, within 99 KB of shared memory: int8 and fp16
// from sm_80, fp8 from sm_89.
//
// Eight warps each own 64 columns of a tile, and kFragments fragments of 16 rows. Operands are read
// one step ahead of the products, so a stage is free, and is refilled, before its last products are
// issued. The fp8 tile is narrower, since sm_90 and sm_100 emulate its product in more registers.
//
// fp16 products are summed in fp16, which GeForce cards do twice as fast, but only over a stage's 64
// values. Each such run is then added in fp32. Codes are below 16, so no run can overflow.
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
  // The narrowest tile is the one that makes a side path's input.
  static constexpr bool kHasSide = !kIsSwiGlu && kColumns > 64;

  // Spreads the same 16-byte piece of eight neighbouring rows over all banks.
  HALO_DEVICE static u32 swizzled(int row, int piece) {
    return row * kDepth + (piece ^ (row / (8 / kPieces) % kPieces)) * 16;
  }

  // One thread's share of an operand's tile. Rows past the end repeat the last, and are not stored.
  template <int kTileRows>
  struct Source {
    u64 base;
    u32 own, last, sweep;  // the offsets of the thread's first row and the matrix's last; a sweep's

    HALO_DEVICE Source(u64 matrix, i64 stride, int first, int rows)
        : base(matrix + first * stride),
          own(threadIdx.x / kPieces * u32(stride)),
          last(min(rows - 1 - first, kTileRows) * u32(stride)),
          sweep(kSweepRows * u32(stride)) {}

    // Sweeps land kSpread apart. `shift` moves the source to another matrix of the same layout.
    template <int kSpread = 1>
    HALO_DEVICE void load(u32 to, int k, bool valid, u64 shift = 0) const {
      // K goes into the offsets where there are no registers to keep each sweep's address in.
      constexpr bool kIsShort = kOperands != kInt8Operands;
      const u32 along = valid ? k : 0;
      const u64 from = base + shift + (kIsShort ? 0 : along);
      auto moved = [&](u32 offset) { return kIsShort ? opaque(offset + along) : offset; };
      const u32 start = moved(own), end = moved(last);
      HALO_UNROLL for (int i = 0; i < kTileRows / kSweepRows; ++i)
        copy_async_ahead(to + i * kSpread * kSweepRows * kDepth, from + min(start + i * sweep, end),
                         valid);
    }
  };

  // One segment of K, on its way through the stages.
  struct Segment {
    Source<kRows> input;
    Source<kColumns / kFactors> weight;
    u64 up_shift;
    int depth;
    u32 base;  // of the stages
    u32 stage = 0;
    int next_k = threadIdx.x % kPieces * 16;

    HALO_DEVICE void fill(u32 which) {
      const u32 to = base + swizzled(threadIdx.x / kPieces, threadIdx.x % kPieces) + which;
      input.load(to, next_k, next_k < depth);
      HALO_UNROLL for (int factor = 0; factor < kFactors; ++factor)
        weight.template load<kFactors>(to + kInputBytes + factor * kSweepRows * kDepth, next_k,
                                       next_k < depth, factor * up_shift);
      commit_copy_group();
      next_k += kDepth;
    }

    HALO_DEVICE void start() {
      HALO_UNROLL for (int i = 0; i < kStages; ++i) fill(i * kStageBytes);
      wait_for_stage<kStages - 1>();
    }

    // Waits for the next stage, once this one has been read. Returns this one, to be filled again.
    HALO_DEVICE u32 advance() {
      const u32 used = stage;
      wait_for_stage<kStages - 2>();
      stage = stage == (kStages - 1) * kStageBytes ? 0 : stage + kStageBytes;
      return used;
    }

    HALO_DEVICE void read_inputs(int step, u32 (&a)[kFragments][4]) const {
      const int lane = threadIdx.x % 32;
      const u32 from = (base + stage + swizzled(warp_row() + lane % 16, lane / 16)) ^ 32 * step;
      HALO_UNROLL for (int i = 0; i < kFragments; ++i) load_matrices(from + i * 16 * kDepth, a[i]);
    }
  };

  HALO_DEVICE static int warp_row() { return threadIdx.x / 32 % kWarpsDown * kFragments * 16; }
  HALO_DEVICE static int warp_column() { return threadIdx.x / 32 / kWarpsDown * 64; }

  // Calls product(fragment, octet, a, b0, b1) for every step of the segment.
  template <class Product>
  HALO_DEVICE static void multiply(Segment segment, Product product) {
    const int lane = threadIdx.x % 32;
    const u32 b_offset =
        kInputBytes + swizzled(warp_column() + lane / 16 * 8 + lane % 8, lane / 8 % 2);
    u32 a[2][kFragments][4], b[2][4][4];
    auto read = [&](int step) {
      segment.read_inputs(step, a[step % 2]);
      const u32 from = segment.base + segment.stage + (b_offset ^ 32 * step);
      HALO_UNROLL for (int i = 0; i < 4; ++i) load_matrices(from + i * 16 * kDepth, b[step % 2][i]);
    };

    segment.start();
    read(0);
    HALO_NO_UNROLL for (int k = 0; k < segment.depth; k += kDepth) {
      HALO_UNROLL for (int step = 0; step < kSteps; ++step) {
        const u32 used = step == kSteps - 1 ? segment.advance() : 0;
        read((step + 1) % kSteps);
        if (step == kSteps - 1) segment.fill(used);
        // Back and forth over the row fragments, so that neighbouring products share an operand.
        HALO_UNROLL for (int octet = 0; octet < 8; ++octet) {
          const u32* pair = b[step % 2][octet / 2] + octet % 2 * 2;
          HALO_UNROLL for (int i = 0; i < kFragments; ++i) {
            const int fragment = octet % 2 ? kFragments - 1 - i : i;
            product(fragment, octet, a[step % 2][fragment], pair[0], pair[1]);
          }
        }
      }
    }
  }

  // Registers hold the fp16 sums of only eight columns, so a warp keeps a stage's inputs and goes
  // across its columns. Each operand's registers are loaded again straight after their last use.
  HALO_DEVICE static void multiply_in_halves(Segment segment, float (&sum)[kFragments][32]) {
    const int lane = threadIdx.x % 32;
    const u32 b_offset = kInputBytes + swizzled(warp_column() + lane % 8, lane / 8);
    u32 a[kSteps][kFragments][4], b[kSteps / 2][4];
    auto read_weights = [&](int octet, int half) {
      const u32 from = (segment.base + segment.stage + b_offset) ^ 64 * half;
      load_matrices(from + octet * 8 * kDepth, b[half]);
    };

    segment.start();
    HALO_UNROLL for (int half = 0; half < kSteps / 2; ++half) read_weights(0, half);
    HALO_UNROLL for (int step = 0; step < kSteps; ++step) segment.read_inputs(step, a[step]);
    HALO_NO_UNROLL for (int k = 0; k < segment.depth; k += kDepth) {
      HALO_UNROLL for (int octet = 0; octet < 8; ++octet) {
        const u32 used = octet == 7 ? segment.advance() : 0;
        u32 halves[kFragments][2] = {};
        HALO_UNROLL for (int step = 0; step < kSteps; ++step) {
          const u32* pair = b[step / 2] + step % 2 * 2;
          HALO_UNROLL for (int i = 0; i < kFragments; ++i)
            mma_half(halves[i][0], halves[i][1], a[step][i], pair[0], pair[1]);
          if (step % 2) read_weights((octet + 1) % 8, step / 2);
          if (octet == 7) segment.read_inputs(step, a[step]);
        }
        HALO_UNROLL for (int i = 0; i < 2 * kFragments; ++i) {
          float low, high, *to = sum[i / 2] + 4 * octet + i % 2 * 2;
          unpack_pair<false>(halves[i / 2][i % 2], low, high);
          to[0] += low, to[1] += high;
        }
        if (octet == 7) segment.fill(used);
      }
    }
  }

  // Where a block's tile starts. It is found afresh at each use, since registers are short.
  struct Corner {
    int top, left;
  };
  HALO_DEVICE static Corner corner(const Params& p) {
    const LinearTile tile(p, opaque(blockIdx.x));
    return {tile.row * kRows, tile.column * (kColumns / kFactors)};
  }

  HALO_DEVICE static void add_side_path(const Params& p, u32 base, float (&sum)[kFragments][32]) {
    const auto [top, left] = corner(p);
    wait_for_stage<0>();
    const Segment side{{p.side_input, p.side_depth, top, p.rows},
                       {p.side_weight, p.side_depth, left, p.columns},
                       0, p.side_depth, base};
    multiply(side, [&](int fragment, int octet, const u32(&a)[4], u32 b0, u32 b1) {
      float* d = sum[fragment] + 4 * octet;
      mma_float<true>(d[0], d[1], d[2], d[3], a, b0, b1);
    });
  }

  // The column table takes the place of the first stage.
  template <class Sum>
  HALO_DEVICE static void store(const Params& p, ColumnPair* table, const Sum (&sum)[kFragments][32]) {
    const Corner at = corner(p);
    const int row = at.top + warp_row() + threadIdx.x % 32 / 4;
    float row_scales[kFragments][2];
    HALO_UNROLL for (int i = 0; i < 2 * kFragments; ++i)
      row_scales[i / 2][i % 2] = load_row_scale<true>(p, row + 8 * i);
    const ColumnPair pair =
        load_table_entry<true, kIsSwiGlu, 64>(p, at.left, threadIdx.x % (kColumns / 2));
    wait_for_stage<0>();
    if (threadIdx.x < kColumns / 2) table[threadIdx.x] = pair;
    __syncthreads();
    with_dtype(p.out_dtype, [&](auto dtype) {
      HALO_UNROLL for (int fragment = 0; fragment < kFragments; ++fragment)
        store_results<decltype(dtype)::value, kIsSwiGlu, 64>(
            p, sum[fragment], table + warp_column() / 2, row_scales[fragment], row + 16 * fragment,
            at.left + warp_column() / kFactors);
    });
  }

  HALO_DEVICE static void run(const Params& p) {
    extern __shared__ __align__(128) u8 shared[];
    ColumnPair* table = reinterpret_cast<ColumnPair*>(shared);
    const auto [top, left] = corner(p);
    const Segment main{{p.input, p.input_stride, top, p.rows},
                       {p.weight, p.weight_stride, left, p.columns},
                       p.up_weight - p.weight, p.depth, shared_address(shared)};
    auto multiply_bytes = [&](auto& sums) {
      multiply(main, [&](int fragment, int octet, const u32(&a)[4], u32 b0, u32 b1) {
        mma_bytes(sums[fragment] + 4 * octet, a, b0, b1);
      });
    };

    const bool has_side = kHasSide && p.side_depth;
    float sum[kFragments][32] = {};
    if constexpr (kOperands == kHalfSumOperands) {
      multiply_in_halves(main, sum);
    } else if constexpr (kOperands == kFp8Operands) {
      multiply_bytes(sum);
    } else {
      i32 exact[kFragments][32] = {};
      multiply_bytes(exact);
      // The epilogue hides the conversions behind its stores, so only a side path has them first.
      if (!has_side) return store(p, table, exact);
      HALO_UNROLL for (int i = 0; i < 32 * kFragments; ++i)
        sum[i / 32][i % 32] = float(exact[i / 32][i % 32]);
    }
    if (has_side) add_side_path(p, main.base, sum);
    store(p, table, sum);
  }
};

}  // namespace halo
