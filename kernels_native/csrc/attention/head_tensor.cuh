// How multi-head attention finds its queries, keys, values and results.
#pragma once
#include "common.cuh"

namespace halo {

// [batch, tokens, heads, width] in 16 bits. Strides are in bytes, and multiples of 16.
struct HeadTensor {
  u64 address;
  i64 batch_stride, token_stride, head_stride;

  HALO_DEVICE u64 row(int batch, int token, int head) const {
    return address + batch * batch_stride + token * token_stride + head * head_stride;
  }
};

}  // namespace halo
