// Activation functions, and the gated product that a pass makes a GEMM's input from.
#pragma once
#include "elements.cuh"

namespace halo {

enum Activation : i32 { kNoActivation, kGeluTanh, kGelu, kSilu, kSigmoid, kRelu, kReluSquared };

// 1 / (1 + 2^exponent).
HALO_DEVICE float logistic(float exponent) { return rcp_approx(1.f + exp2_approx(exponent)); }

HALO_DEVICE float sigmoid(float x) { return logistic(-1.442695041f * x); }

// (1 + tanh(u)) / 2 is sigmoid(2 u).
HALO_DEVICE float gelu_tanh(float x) {
  return x * logistic(x * fmaf(x * x, -0.1029432397f, -2.302208198f));
}

// The exponent is a minimax fit to the normal distribution's logit. The result is within 4e-6 of
// the one by erf, for every x.
HALO_DEVICE float gelu(float x) {
  const float square = x * x;
  float fit = fmaf(square, -3.21037462e-6f, 8.79097188e-5f);
  fit = fmaf(square, fit, 3.62047968e-4f);
  fit = fmaf(square, fit, -0.105229977f);
  return x * logistic(x * fmaf(square, fit, -2.30204378f));
}

template <int kCount>
HALO_DEVICE void activate(i32 activation, float* values) {
  auto each = [&](auto function) {
    HALO_UNROLL for (int i = 0; i < kCount; ++i) values[i] = function(values[i]);
  };
  if (activation == kNoActivation) return;
  if (activation == kGeluTanh) {
    each([](float x) { return gelu_tanh(x); });
  } else if (activation == kSilu) {
    each([](float x) { return x * sigmoid(x); });
  } else if (activation == kGelu) {
    each([](float x) { return gelu(x); });
  } else if (activation == kSigmoid) {
    each([](float x) { return sigmoid(x); });
  } else {
    each([](float x) { return max_or_nan(x, 0.f); });
    if (activation == kReluSquared) each([](float x) { return x * x; });
  }
}

// scale * activation(a) * b, of two matrices in one dtype. Where head_dim is set, `a` has one
// column for that many of b's, and a dtype of its own.
struct GatedProduct {
  u64 a, b;                // b may be null
  i64 a_stride, b_stride;  // bytes between rows
  i32 activation;
  i32 head_dim, head_dtype;  // head_dim is a multiple of 8
  float scale;

  // What `a` has for the head whose octet starts at this column; zero when not `valid`.
  HALO_DEVICE float load_head(u32 row, u32 column, bool valid) const {
    // The middle of the column's octet is too far from a head's edge for any rounding to cross it.
    const u32 head = __fdividef(column + 4, head_dim);
    return valid ? load_element(a + row * a_stride, head, head_dtype) : 0.f;
  }
};

}  // namespace halo
