// Recalibrates the chance of a whole path, by how each tenth of the scale has held so far.
//
// A long path multiplies its nodes' chances, and with them their errors. So each tenth counts the
// paths that it was given to and those that came, and moves its middle until the two agree. The map
// rises strictly, so it changes no node's rank.
#pragma once

#include "chances.cuh"

namespace ddtree::tree {

// A tenth moves by its surplus of acceptances over this weight and this share of its nodes. What
// it leaves of a steady error is about that share.
constexpr int kTenthWeight = 32 * kOne;
constexpr float kSlack = 0.1f;
constexpr float kLeastGap = 0.01f;  // between two tenths' knots
// Long, or a tenth would go on chasing its noise.
constexpr int kTenthMemory = 32 * kMemory;

__device__ __forceinline__ int tenth_of(const Promise& promise) {
  const int tenth = min(promise.of_path * kTenths / kOne, kTenths - 1);
  return kFirstTenth + promise.cell / kHeatCells * kTenths + tenth;
}

struct Scale {
  float knots[kTenths];  // the products of chances that map to the tenths' middles

  __device__ static float middle(int tenth) { return (tenth + 0.5f) / kTenths; }

  __device__ void fit(const Counts* counts, int heat) {
    float least = kLeastGap / 2;
#pragma unroll
    for (int tenth = 0; tenth < kTenths; ++tenth) {
      const Counts own = counts[kFirstTenth + heat * kTenths + tenth];
      const float move = (own.came - own.promised) / (kTenthWeight + kSlack * own.nodes);
      const float most = 1 - (kTenths - 0.5f - tenth) * kLeastGap;
      knots[tenth] = fminf(fmaxf(middle(tenth) - move, least), most);
      least = knots[tenth] + kLeastGap;
    }
  }

  // From a product's logarithm to its path's, linearly between the knots.
  __device__ float log_chance(float log_product) const {
    const float product = expf(log_product);
    if (product <= knots[0]) return log_product + logf(middle(0) / knots[0]);  // it may underflow
    int below = 0;
    for (int tenth = 1; tenth < kTenths; ++tenth) below += product > knots[tenth];
    const bool is_last = below == kTenths - 1;
    const float knot = is_last ? 1 : knots[below + 1], chance = is_last ? 1 : middle(below + 1);
    return logf(chance - (chance - middle(below)) * (knot - product) / (knot - knots[below]));
  }
};

}  // namespace ddtree::tree
