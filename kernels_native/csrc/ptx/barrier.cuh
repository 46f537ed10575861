// A barrier that counts threads.
#pragma once
#include "common.cuh"

namespace halo {

// Waits for all kThreads of the block. Unlike __syncthreads, whole warps may reach it from different
// places in the code. compute-sanitizer's synccheck reports that as divergence all the same.
template <int kThreads>
HALO_DEVICE void sync_threads() {
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}

}  // namespace halo
