// The built module: says which kernels it holds, and hands out their driver handles.
// It launches nothing. runtime/prebuilt.py decides whether a kernel fits, and runtime/driver.py launches it.
#include <cuda_runtime_api.h>
#include <nanobind/nanobind.h>

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

namespace nb = nanobind;

// cmake/generate.py writes variants.inc, and these two functions into each variant's unit.
#define HALO_VARIANT(name, group, ...)   \
  extern "C" const void* name##_entry(); \
  extern "C" const char* name##_digest();
#include "variants.inc"
#undef HALO_VARIANT

namespace {

struct Kernel {
  const char* name;
  const char* group;
  const char* digest;
  const void* entry;
  std::vector<const char*> images;
};

const Kernel kKernels[] = {
#define HALO_VARIANT(name, group, ...) \
  {#name, group, name##_digest(), name##_entry(), {__VA_ARGS__}},
#include "variants.inc"
#undef HALO_VARIANT
};

std::uintptr_t function(const char* name) {
  for (const Kernel& kernel : kKernels) {
    if (std::strcmp(kernel.name, name) != 0) continue;
    cudaFunction_t handle = nullptr;
    const cudaError_t error = cudaGetFuncBySymbol(&handle, kernel.entry);
    if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorName(error));
    return reinterpret_cast<std::uintptr_t>(handle);
  }
  throw std::runtime_error(std::string("no kernel is named ") + name);
}

}  // namespace

NB_MODULE(_C, m) {
  nb::list architectures;
  nb::set groups;
  nb::dict kernels;
  for (int capability : {HALO_ARCHITECTURES}) architectures.append(capability);
  for (const Kernel& kernel : kKernels) {
    nb::list images;
    for (const char* image : kernel.images) images.append(image);
    kernels[kernel.name] = nb::make_tuple(kernel.digest, images);
    groups.add(kernel.group);
  }
  m.attr("version") = HALO_VERSION;
  m.attr("cuda_version") = CUDART_VERSION;
  m.attr("architectures") = architectures;
  m.attr("families") = groups;  // the name that modules already built have
  m.attr("kernels") = kernels;  // name -> (source digest, images such as "sm_86", "compute_80")
  m.def("function", &function, nb::arg("name"), "A kernel's CUfunction in the current context.");
}
