// GGUF's block formats. A row is a run of blocks, each with its own scales. A format's decode()
// gives eight values of one block, from element `i`, exactly as ggml does in fp32.
#pragma once
#include "dequantize/fields.cuh"

namespace halo::gguf {

template <int kElementCount, int kByteCount>
struct Block {
  static constexpr int kElements = kElementCount, kBytes = kByteCount;
  static constexpr int kAlignment = kBytes % 8 == 0 ? 8 : kBytes % 4 == 0 ? 4 : 2;
};

HALO_DEVICE void affine(const u32 (&codes)[8], int zero, float scale, float shift,
                        float (&values)[8]) {
  HALO_UNROLL for (int i = 0; i < 8; ++i) values[i] = fmaf(level(codes[i], zero), scale, shift);
}

// Q4_0, Q4_1, Q5_0 and Q5_1: a scale, perhaps a minimum, perhaps the fifth bits, and the nibbles.
template <int kBits, bool kHasMinimum>
struct Small : Block<32, 2 + 2 * kHasMinimum + 4 * kBits> {
  HALO_DEVICE static void decode(const u8* block, u32 i, float (&values)[8]) {
    u32 codes[8] = {};
    Field<4, 16>{block + Small::kBytes - 16}.read<Small::kAlignment>(i, codes);
    if constexpr (kBits == 5) Field<1, 1>{block + Small::kBytes - 20}.read<1>(i, codes, 4);
    const float minimum = kHasMinimum ? load_half(block + 2) : 0;
    affine(codes, kHasMinimum ? 0 : 1 << (kBits - 1), load_half(block), minimum, values);
  }
};

struct Q8 : Block<32, 34> {
  HALO_DEVICE static void decode(const u8* block, u32 i, float (&values)[8]) {
    u32 codes[8] = {};
    Field<8, 1>{block + 2}.read<kAlignment>(i, codes);
    HALO_UNROLL for (int j = 0; j < 8; ++j) codes[j] ^= 128;
    affine(codes, 128, load_half(block), 0, values);
  }
};

// Each 16 elements have a scale and a minimum of 4 bits.
struct Q2K : Block<256, 84> {
  HALO_DEVICE static void decode(const u8* block, u32 i, float (&values)[8]) {
    u32 codes[8] = {};
    Field<2, 32>{block + 16}.read<kAlignment>(i, codes);
    const u32 both = __ldg(block + i / 16);
    affine(codes, 0, load_half(block + 80) * level(both % 16),
           -load_half(block + 82) * level(both / 16), values);
  }
};

// Each 16 elements have a scale of 6 bits.
struct Q3K : Block<256, 110> {
  HALO_DEVICE static void decode(const u8* block, u32 i, float (&values)[8]) {
    u32 codes[8] = {};
    Field<2, 32>{block + 32}.read<kAlignment>(i, codes);
    Field<1, 32>{block}.read<kAlignment>(i, codes, 2);
    const u32 scale = Field<4, 8>{block + 96}[i / 16] | Field<2, 4>{block + 104}[i / 16] << 4;
    affine(codes, 4, load_half(block + 108) * level(scale, 32), 0, values);
  }
};

// Q4_K and Q5_K: each 32 elements have a scale and a minimum of 6 bits, in three words. The first
// four scales and minimums have a byte each, whose spare bits complete the nibbles of the last four.
template <int kBits>
struct Q45K : Block<256, 16 + 32 * kBits> {
  HALO_DEVICE static void decode(const u8* block, u32 i, float (&values)[8]) {
    u32 codes[8] = {};
    Field<4, 32>{block + Q45K::kBytes - 128}.read<8>(i, codes);
    if constexpr (kBits == 5) Field<1, 32>{block + 16}.read<8>(i, codes, 4);
    const u8* own = block + 4 + i / 32 % 4;
    const u32 nibbles = __ldg(own + 8);
    auto six_bits = [&](u32 byte, u32 nibble) {
      return level(i < 128 ? byte % 64 : byte / 64 * 16 | nibble);
    };
    affine(codes, 0, load_half(block) * six_bits(__ldg(own), nibbles % 16),
           -load_half(block + 2) * six_bits(__ldg(own + 4), nibbles / 16), values);
  }
};

// Each 16 elements have a scale in int8.
struct Q6K : Block<256, 210> {
  HALO_DEVICE static void decode(const u8* block, u32 i, float (&values)[8]) {
    u32 codes[8] = {};
    Field<4, 64>{block}.read<kAlignment>(i, codes);
    Field<2, 32>{block + 128}.read<kAlignment>(i, codes, 4);
    const float scale = level(__ldg(block + 192 + i / 16) ^ 128, 128);
    affine(codes, 32, load_half(block + 208) * scale, 0, values);
  }
};

// The nibbles of the IQ4 formats choose among 16 levels, which stand here as bytes, plus 128.
template <int kAlignment>
HALO_DEVICE void decode_iq4(const u8* nibbles, u32 i, float scale, float (&values)[8]) {
  u32 codes[8] = {};
  Field<4, 16>{nibbles}.read<kAlignment>(i, codes);
  HALO_UNROLL for (int j = 0; j < 8; ++j) {
    const u32 low = __byte_perm(0x3f2d1801u, 0x766a5d4fu, codes[j] % 8);
    const u32 high = __byte_perm(0xa6998d81u, 0xf1d9c5b5u, codes[j] % 8);
    codes[j] = (codes[j] < 8 ? low : high) % 256;
  }
  affine(codes, 128, scale, 0, values);
}

struct Iq4Nl : Block<32, 18> {
  HALO_DEVICE static void decode(const u8* block, u32 i, float (&values)[8]) {
    decode_iq4<kAlignment>(block + 2, i, load_half(block), values);
  }
};

// Each 32 elements have a scale of 6 bits.
struct Iq4Xs : Block<256, 136> {
  HALO_DEVICE static void decode(const u8* block, u32 i, float (&values)[8]) {
    const u32 scale = Field<4, 1>{block + 4}[i / 32] | Field<2, 1>{block + 2}[i / 32] << 4;
    decode_iq4<kAlignment>(block + 8, i, load_half(block) * level(scale, 32), values);
  }
};

}  // namespace halo::gguf
