// What a kernel may touch, to the byte: live tensors, its shared arrays, parameters and stack.
//
// Kernels are compiled with AddressSanitizer's instrumentation as calls, which land here. Its own
// runtime would have to be preloaded into Python, and knows neither fibers nor shared memory.
#include <cstring>
#include <map>

#include "runtime.h"

namespace emu {
namespace {

struct Range {
  u64 begin, bytes;

  bool holds(u64 address, u64 size) const {
    return address - begin < bytes && size <= bytes - (address - begin);
  }
};

// A shared address is an array's number, from 1, above an offset of this many bits.
constexpr u32 kOffsetBits = 20;

std::map<u64, u64> tensors;  // bytes by address
Range recent, parameters, constants;
alignas(1024) u8 dynamic[1 << kOffsetBits];
std::vector<Range> shared;  // the dynamic array, then the static ones
u64 shared_room;

void require_aligned(u64 address, u32 bytes, const char* access, const char* space) {
  if (address % bytes) fault("misaligned %s of %u bytes of %s memory", access, bytes, space);
}

void require_tensor(u64 address, u64 bytes, const char* access) {
  if (recent.holds(address, bytes)) return;
  auto found = tensors.upper_bound(address);
  if (found == tensors.begin()) fault("out of bounds: %s of %#llx, in no tensor", access, address);
  --found;
  recent = {found->first, found->second};
  if (!recent.holds(address, bytes))
    fault("out of bounds: %s of %llu bytes at offset %llu of a tensor of %llu bytes", access, bytes,
          address - recent.begin, recent.bytes);
}

[[gnu::noinline]] void check_off_stack(u64 address, u64 bytes, u32 alignment, bool is_write) {
  const char* access = is_write ? "write" : "read";
  if (!is_write && (parameters.holds(address, bytes) || constants.holds(address, bytes))) return;
  for (const Range& array : shared) {
    if (array.holds(address, bytes)) return require_aligned(address, alignment, access, "shared");
  }
  if (Range{u64(dynamic), sizeof dynamic}.holds(address, 1))
    shared_memory(address - u64(dynamic) + (1 << kOffsetBits), bytes, access);
  require_tensor(address, bytes, access);
  require_aligned(address, alignment, access, "global");
}

}  // namespace

void begin_launch(const Kernel& kernel, const void* params, u32 dynamic_bytes, u32 shared_limit) {
  recent = {};
  parameters = {u64(params), kernel.params_bytes};
  constants = {u64(kernel.constants_begin), u64(kernel.constants_end - kernel.constants_begin)};
  shared = {{u64(dynamic), dynamic_bytes}};
  shared_room = shared_limit - dynamic_bytes;
}

void begin_block() {
  for (const Range& array : shared)
    memset(reinterpret_cast<u8*>(array.begin), kPoison, array.bytes);
}

void* dynamic_shared() { return dynamic; }

void declare_shared(void* array, u32 bytes) {
  for (const Range& known : shared) {
    if (known.begin == u64(array)) return;
  }
  EMU_NOTE_SITE();
  if (bytes > shared_room) fault("the block needs more shared memory than the card has");
  shared_room -= bytes;
  shared.push_back({u64(array), bytes});
  memset(array, kPoison, bytes);
}

u32 shared_address(const void* pointer) {
  for (u32 i = 0; i < shared.size(); ++i) {
    const u64 offset = u64(pointer) - shared[i].begin;
    if (offset <= shared[i].bytes) return ((i + 1) << kOffsetBits) + offset;
  }
  EMU_NOTE_SITE();
  fault("out of bounds: a pointer is taken for shared memory, and is in no shared array");
}

u8* global_memory(u64 address, u32 bytes, const char* access) {
  require_tensor(address, bytes, access);
  require_aligned(address, bytes, access, "global");
  return reinterpret_cast<u8*>(address);
}

u8* shared_memory(u32 address, u32 bytes, const char* access) {
  const u32 index = (address >> kOffsetBits) - 1, offset = address % (1 << kOffsetBits);
  if (index >= shared.size())
    fault("out of bounds: %s of %#x, in no shared array", access, address);
  if (offset + bytes > shared[index].bytes)
    fault("out of bounds: %s of %u bytes at offset %u of a shared array of %llu bytes", access,
          bytes, offset, shared[index].bytes);
  if (offset & (bytes - 1)) fault("misaligned %s of %u bytes of shared memory", access, bytes);
  return reinterpret_cast<u8*>(shared[index].begin + offset);
}

EMU_EXPORT void emu_add_tensor(u64 address, u64 bytes) { tensors[address] = bytes; }
EMU_EXPORT void emu_remove_tensor(u64 address) { tensors.erase(address); }

#define EMU_CHECK(bytes, alignment, is_write)           \
  if (address - u64(stacks) < sizeof stacks) return;    \
  EMU_NOTE_SITE();                                      \
  check_off_stack(address, bytes, alignment, is_write);
#define EMU_HOOKS(size)                                                                      \
  EMU_EXPORT void __asan_load##size##_noabort(u64 address) { EMU_CHECK(size, size, false) } \
  EMU_EXPORT void __asan_store##size##_noabort(u64 address) { EMU_CHECK(size, size, true) }
EMU_HOOKS(1) EMU_HOOKS(2) EMU_HOOKS(4) EMU_HOOKS(8) EMU_HOOKS(16)
EMU_EXPORT void __asan_loadN_noabort(u64 address, u64 bytes) { EMU_CHECK(bytes, 1, false) }
EMU_EXPORT void __asan_storeN_noabort(u64 address, u64 bytes) { EMU_CHECK(bytes, 1, true) }
EMU_EXPORT void __asan_handle_no_return() {}

// UndefinedBehaviorSanitizer's, for arrays of known size and for what would kill the process.
EMU_EXPORT void __ubsan_handle_out_of_bounds(void*, long index) {
  EMU_NOTE_SITE();
  fault("out of bounds: index %ld of an array", index);
}

EMU_EXPORT void __ubsan_handle_divrem_overflow(void*, long, long) {
  EMU_NOTE_SITE();
  fault("an integer is divided by zero");
}

}  // namespace emu
