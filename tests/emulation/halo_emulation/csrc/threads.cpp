// Runs a grid one block at a time, with a fiber for each thread.
//
// A warp runs alone until all its lanes reach the barrier or return, and a lane until it needs the
// other lanes. So warps are as far out of step as the barriers allow, and a missing one shows.
// Odd blocks run their warps last to first, for the races that go the other way.
#include <cstdarg>
#include <cstdio>

#include "runtime.h"

emu::Dim threadIdx, blockIdx, blockDim, gridDim;

// swapcontext makes a system call for the signal mask, and a tensor-core product is 32 switches.
extern "C" void switch_stacks(void** save, void* resume) __attribute__((visibility("hidden")));
asm(R"(
  .text
switch_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");

namespace emu {

Thread* thread;
Warp* warp;
alignas(64) u8 stacks[kMaxThreads * kStackBytes];
const void* site;

namespace {

Thread threads[kMaxThreads];
Warp warps[kMaxThreads / 32];
void* scheduler;
const Kernel* kernel;
const void* params;
char message[512];

void resume(void** save, u32 index) {
  threadIdx.x = index;
  thread = &threads[index];
  switch_stacks(save, thread->stack_pointer);
}

// Leaves a lane that cannot go on, for another of its warp or else for the scheduler.
void yield() {
  Warp& w = *warp;
  u32 ready = w.live & ~w.gathered & ~w.at_barrier;
  if (!ready) {
    if (!w.gathered) return switch_stacks(&thread->stack_pointer, scheduler);
    if (w.at_barrier)
      fault("deadlock: lanes %#x wait for their warp, and lanes %#x at a barrier", w.gathered,
            w.at_barrier);
    w.collective(w);
    ready = w.live, w.gathered = 0;
  }
  const u32 next = (threadIdx.x & ~31u) + __builtin_ctz(ready);
  if (next != threadIdx.x) resume(&thread->stack_pointer, next);
}

void run_thread() {
  kernel->run(params);
  warp->live &= ~(1u << threadIdx.x % 32);
  yield();
}

void start_threads() {
  for (u32 index = 0; index < blockDim.x; ++index) {
    // What switch_stacks pops, under a return address that leaves the stack as a call would.
    void** top = reinterpret_cast<void**>(stacks + (index + 1) * kStackBytes);
    top[-2] = reinterpret_cast<void*>(run_thread);
    threads[index].stack_pointer = top - 8;
    threads[index].copies.clear();
    threads[index].committed_groups = 0;
    Warp& w = warps[index / 32];
    w.live = ~0u >> (31 - index % 32), w.gathered = 0;
  }
}

void run_block(bool backwards) {
  begin_block();
  start_threads();
  const u32 count = (blockDim.x + 31) / 32;
  // Each round ends with every live thread at the barrier.
  for (bool live = true; live;) {
    live = false;
    for (u32 n = 0; n < count; ++n) {
      const u32 index = backwards ? count - 1 - n : n;
      warp = &warps[index];
      warp->at_barrier = 0;
      if (warp->live) resume(&scheduler, 32 * index + __builtin_ctz(warp->live));
      if (*message) return;
      live |= warp->live != 0;
    }
  }
}

void require_full(u32 mask) {
  if (mask != ~0u) fault("only full warp masks are emulated, not %#x", mask);
}

}  // namespace

void fault(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  const int used = vsnprintf(message, sizeof message - 100, format, arguments);
  va_end(arguments);
  snprintf(message + min(used, int(sizeof message) - 101), 100,
           ", in thread %u of block (%u, %u, %u)", threadIdx.x, blockIdx.x, blockIdx.y, blockIdx.z);
  switch_stacks(&thread->stack_pointer, scheduler);
  __builtin_unreachable();
}

void gather(Collective collective) {
  if (warp->gathered && warp->collective != collective)
    fault("deadlock: a warp's lanes wait in different instructions");
  warp->collective = collective;
  warp->gathered |= 1u << threadIdx.x % 32;
  yield();
}

void barrier() {
  EMU_NOTE_SITE();
  warp->at_barrier |= 1u << threadIdx.x % 32;
  yield();
}

u64 shuffle(u32 mask, u64 value, u32 source_lane) {
  EMU_NOTE_SITE();
  require_full(mask);
  const u32 lane = threadIdx.x % 32;
  warp->value[lane] = value, warp->source[lane] = source_lane % 32;
  gather([](Warp& w) {
    u64 given[32];
    for (int i = 0; i < 32; ++i) given[i] = w.live >> i & 1 ? w.value[i] : ~0ull;
    for (int i = 0; i < 32; ++i) w.value[i] = given[w.source[i]];
  });
  return warp->value[lane];
}

u32 reduce_max(u32 mask, u32 value) {
  EMU_NOTE_SITE();
  require_full(mask);
  const u32 lane = threadIdx.x % 32;
  warp->value[lane] = value;
  gather([](Warp& w) {
    u64 largest = 0;
    for (int i = 0; i < 32; ++i) largest = max(largest, w.live >> i & 1 ? w.value[i] : 0);
    for (u64& each : w.value) each = largest;
  });
  return warp->value[lane];
}

// Returns what went wrong, or null. `offset` is then the place in the kernel's library, or 0.
EMU_EXPORT const char* emu_launch(const Kernel* launched, const u32* grid, u32 block_threads,
                                  u32 dynamic_bytes, u32 shared_limit, const void* bytes,
                                  u64* offset) {
  alignas(128) static u8 constant_bank[4096];
  __builtin_memcpy(constant_bank, bytes, launched->params_bytes);
  kernel = launched, params = constant_bank, site = nullptr, *message = 0;
  gridDim = {grid[0], grid[1], grid[2]}, blockDim = {block_threads, 1, 1};
  begin_launch(*kernel, params, dynamic_bytes, shared_limit);
  for (u64 n = 0; n < u64(grid[0]) * grid[1] * grid[2] && !*message; ++n) {
    blockIdx = {u32(n % grid[0]), u32(n / grid[0] % grid[1]), u32(n / grid[0] / grid[1])};
    run_block(n % 2);
  }
  *offset = site ? static_cast<const char*>(site) - kernel->constants_begin - 1 : 0;
  return *message ? message : nullptr;
}

}  // namespace emu
