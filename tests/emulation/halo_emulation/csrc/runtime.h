// What the runtime's three parts share: threads.cpp, memory.cpp and ptx.cpp.
#pragma once
#include <vector>

#include "cuda.h"

#define EMU_EXPORT extern "C" __attribute__((visibility("default")))
#pragma GCC visibility push(hidden)

namespace emu {

constexpr u32 kMaxThreads = 1024;
// Not a power of two, so that the lanes' frames do not compete for the same cache sets.
constexpr u64 kStackBytes = 64 * 1024 + 1088;
// NaN in every floating-point type.
constexpr u8 kPoison = 0xff;

struct AsyncCopy {
  u8* to;
  u8 data[16];
  u32 bytes, group;
};

struct Thread {
  void* stack_pointer;
  std::vector<AsyncCopy> copies;
  u32 committed_groups;
};

struct Warp;
using Collective = void (*)(Warp&);

struct Warp {
  // Masks of lanes: not yet returned, waiting for `collective`, and waiting at the barrier.
  u32 live, gathered, at_barrier;
  Collective collective;
  // A lane touches only its own entries; the collective reads and writes them all.
  alignas(32) u32 a[4][32], b[2][32];
  union {
    float real[16][8];
    u32 word[16][8];
  } sum;
  u64 value[32];
  u32 source[32];
};

extern Thread* thread;
extern Warp* warp;
extern u8 stacks[kMaxThreads * kStackBytes];
// Where in the kernel the latest checked operation was, for a fault's message.
extern const void* site;

// Waits for the warp's other live lanes. The last to arrive runs `collective` for all of them.
void gather(Collective collective);

void begin_launch(const Kernel& kernel, const void* params, u32 dynamic_bytes, u32 shared_limit);
void begin_block();
// These fault unless the access is aligned and within one tensor, or one shared array.
u8* global_memory(u64 address, u32 bytes, const char* access);
u8* shared_memory(u32 address, u32 bytes, const char* access);

}  // namespace emu

#pragma GCC visibility pop
#define EMU_NOTE_SITE() (emu::site = __builtin_return_address(0))
