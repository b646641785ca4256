// The short convolution and its SiLU, along each node's own ancestors. It changes no window.
#pragma once

#include "params.cuh"

namespace ddtree::delta {

constexpr int kConvolveThreads = 256;

struct ConvolveParams {
  Floats inputs;         // [tokens, channels], with rows `input_stride` apart
  Floats weights, bias;  // [channels, taps] and [channels]; the bias may be null
  Floats windows;        // [slots, channels, taps - 1], oldest first
  int64_t input_stride, slot_stride, channel_stride, place_stride;
  Indices slots;
  Trees trees;
  int channels, taps;
  Floats out, kept_inputs;  // [tokens, channels]
};

// The nodes that one node sees, from the latest back.
class Ancestors {
 public:
  __device__ __forceinline__ Ancestors(const Trees& trees, int request, int node) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const int other = i * ptx::kWarpSize + ptx::lane_index();
      words_[i] = __ballot_sync(ptx::kAllLanes, trees.sees(request, node, other));
    }
  }

  // Negative once there is none.
  __device__ __forceinline__ int next() {
    int node = -1;
#pragma unroll
    for (int i = kWords - 1; i >= 0; --i) {
      if (node >= 0 || words_[i] == 0) continue;
      const int bit = ptx::kWarpSize - 1 - __clz(words_[i]);
      words_[i] ^= 1u << bit;
      node = i * ptx::kWarpSize + bit;
    }
    return node;
  }

 private:
  static constexpr int kWords = ceil_div(kMaxNodes, ptx::kWarpSize);
  uint32_t words_[kWords];
};

// Block (x, y) takes token x.
__global__ void __launch_bounds__(kConvolveThreads) ddtree_delta_convolve(const ConvolveParams p) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const int64_t token = blockIdx.x;
  const int request = token / p.trees.nodes, node = token % p.trees.nodes;
  const int channel = blockIdx.y * kConvolveThreads + threadIdx.x;
  Ancestors ancestors(p.trees, request, node);
  if (channel >= p.channels) return;

  const int64_t window = p.slots[request] * p.slot_stride + channel * p.channel_stride;
  int place = p.taps - 1;
  float sum = p.bias.data == nullptr ? 0 : p.bias[channel];
#pragma unroll 4
  for (int tap = p.taps - 1; tap >= 0; --tap) {
    int source = ancestors.next();
    if (tap == p.taps - 1) source = node;
    const int64_t at = (token - node + source) * p.input_stride + channel;
    const float value = source < 0 ? p.windows[window + --place * p.place_stride] : p.inputs[at];
    sum += p.weights[channel * p.taps + tap] * value;
  }
  p.out.set(token * p.channels + channel, sum / (1 + expf(-sum)));
  p.kept_inputs.set(token * p.channels + channel, p.inputs[token * p.input_stride + channel]);
}

}  // namespace ddtree::delta
