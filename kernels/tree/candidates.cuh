// A draft position's likeliest tokens, as the kernels pass them on.
//
// A list is `length` keys, best first, and then one word that holds the log-sum-exp of all the
// logits that they were chosen from. So lists of parts of a vocabulary merge into that of the whole.
#pragma once

#include <cmath>
#include <cstdint>

namespace ddtree::tree {

constexpr int kWarpSize = 32;
constexpr unsigned kWholeWarp = 0xffffffffu;
constexpr int kThreads = 256;
constexpr int kMaxBudget = 256;
constexpr int kMaxNodes = kMaxBudget + 1;

// Orders by logit, and then by the lower token. No two are equal, which makes ranking simple.
using Key = int64_t;
constexpr Key kNoKey = INT64_MIN;  // fills a list whose vocabulary is too small

// Its own inverse. Maps a float's bits to an int that compares as the float does.
__device__ __forceinline__ int flip_negative(int bits) { return bits ^ ((bits >> 31) & INT32_MAX); }

__device__ __forceinline__ int ordered(float value) { return flip_negative(__float_as_int(value)); }

__device__ __forceinline__ float unordered(int value) {
  return __int_as_float(flip_negative(value));
}

__device__ __forceinline__ Key make_key(float logit, int token) {
  return Key{ordered(logit)} * (Key{1} << 32) + static_cast<uint32_t>(~token);
}

__device__ __forceinline__ float logit_of(Key key) {
  return key == kNoKey ? -INFINITY : unordered(key >> 32);
}

__device__ __forceinline__ int token_of(Key key) { return ~static_cast<int>(key); }

// [parts, rows, length + 1], contiguous.
struct Lists {
  Key* words;
  int parts, rows, length;

  __device__ __forceinline__ Key* keys(int part, int row) const {
    return words + (int64_t{part} * rows + row) * (length + 1);
  }
  __device__ __forceinline__ float lse(int part, int row) const {
    return __int_as_float(static_cast<int>(keys(part, row)[length]));
  }
  __device__ __forceinline__ void set_lse(int part, int row, float value) const {
    keys(part, row)[length] = __float_as_int(value);
  }
};

}  // namespace ddtree::tree
