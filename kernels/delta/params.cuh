// What the kernels for gated delta nets agree on. docs/hybrids.md explains the design.
#pragma once

#include "../numbers.cuh"
#include "../ptx.cuh"

namespace ddtree::delta {

constexpr int kKeyDim = 128;
constexpr int kMaxNodes = 65;
constexpr int kWarps = 4;
constexpr int kThreads = kWarps * ptx::kWarpSize;
constexpr int kWarpRows = 8;  // of a head's state, which has a row for each value dimension
constexpr int kBlockRows = kWarps * kWarpRows;

// An array of fp32, bf16 or fp16. SGLang lets a user or a checkpoint choose for each of several.
struct Floats {
  enum Kind { kFloat, kBf16, kHalf };
  void* data;
  Kind kind;

  __device__ __forceinline__ float operator[](int64_t at) const {
    if (kind == kFloat) return static_cast<const float*>(data)[at];
    return widen(static_cast<const uint16_t*>(data)[at]).x;
  }

  __device__ __forceinline__ void set(int64_t at, float value) const {
    if (kind == kFloat) {
      static_cast<float*>(data)[at] = value;
    } else {
      static_cast<uint16_t*>(data)[at] = narrow(value, 0);
    }
  }

  // From a multiple of four on.
  __device__ __forceinline__ float4 four(int64_t at) const {
    if (kind == kFloat) return static_cast<const float4*>(data)[at / 4];
    const uint2 words = static_cast<const uint2*>(data)[at / 4];
    const float2 low = widen(words.x), high = widen(words.y);
    return {low.x, low.y, high.x, high.y};
  }

  __device__ __forceinline__ void set_four(int64_t at, const float4& v) const {
    if (kind == kFloat) {
      static_cast<float4*>(data)[at / 4] = v;
    } else {
      static_cast<uint2*>(data)[at / 4] = {narrow(v.x, v.y), narrow(v.z, v.w)};
    }
  }

 private:
  __device__ __forceinline__ float2 widen(uint32_t pair) const {
    return kind == kBf16 ? unpack<bf16>(pair) : unpack<half>(pair);
  }

  __device__ __forceinline__ uint32_t narrow(float low, float high) const {
    return kind == kBf16 ? pack<bf16>(low, high) : pack<half>(low, high);
  }
};

// Which nodes each node follows. They are never later ones.
struct Trees {
  const uint8_t* mask;  // [batch, nodes, nodes]; null for chains
  int nodes;

  __device__ __forceinline__ bool sees(int request, int node, int other) const {
    if (other > node) return false;
    return mask == nullptr || mask[(int64_t{request} * nodes + node) * nodes + other];
  }
};

// What a node does to the state: it decays it, and adds the product of an update and a key.
// Each array is by token, for one layer or for all in turn.
struct Steps {
  float* keys;     // [tokens, key heads, kKeyDim], of length one
  float* updates;  // [tokens, heads, value dim]
  float* decays;   // [tokens, heads], natural logarithms
  int key_heads, heads, value_dim;

  __device__ __forceinline__ int row_tiles() const { return value_dim / kBlockRows; }
  __device__ __forceinline__ int key_head(int head) const { return head / (heads / key_heads); }
};

}  // namespace ddtree::delta
