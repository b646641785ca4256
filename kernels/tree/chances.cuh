// The chance that the target accepts a node once it has accepted the parent, learned while serving.
//
// A node has a prior, and falls in a cell by its features. A cell counts its nodes, the
// acceptances that their priors promised and those that came, and so corrects a prior's odds. Most
// cells fill slowly, so each starts from its group's correction. What they still get wrong at one
// level of the scale, that level's own counts correct in turn. The counts are integers, so every
// rank has the same ones in whatever order its threads add.
#pragma once

#include "candidates.cuh"

namespace ddtree::tree {

constexpr int kHeats = 3, kMatchBins = 9, kDraftBins = 8, kDepthBins = 4;
constexpr int kGroupCells = 1 + kDraftBins * kDepthBins;  // the first counts for the whole group
constexpr int kHeatCells = 2 * kMatchBins * 2 * kGroupCells, kLevels = 8;
constexpr int kCells = kHeats * (kHeatCells + kLevels);  // the levels come last
constexpr int kOne = 1 << 12;  // an acceptance, in the counts
// What an empty group, and an empty cell, count as having seen.
constexpr int kGroupWeight = kOne / 2, kCellWeight = 2 * kOne;
constexpr int kMemory = 2048 * kOne;  // a cell is halved when its nodes pass this
constexpr int kRivalLead = 3;         // in tokens, from which a sibling's match counts as a rival
constexpr float kHighestChance = 0.999f;

struct Counts {
  int nodes, promised, came;
};

struct Features {
  int heat;       // greedy, mild or hot sampling
  float drafted;  // the drafter's probability, or negative if it did not offer the node
  int match;      // the length of the match that the node continues, or 0
  int depth;
  int longest;  // of its own match and its siblings'

  // A shorter match than a sibling's comes true only where that one fails.
  __device__ float prior() const {
    const float copied = match / (match + 3.0f) * (longest > match ? 3 / (longest + 3.0f) : 1);
    if (drafted < 0) return copied;
    return fminf(1 - (1 - drafted) * (1 - 0.5f * copied), kHighestChance);
  }

  __device__ int cell() const {
    const int draft_bin = (drafted > 0.03f) + (drafted > 0.1f) + (drafted > 0.2f) +
                          (drafted > 0.4f) + (drafted > 0.6f) + (drafted > 0.8f) +
                          (drafted > 0.95f);
    const int match_bin = min(match, 4) + (match >= 6) + (match >= 10) + (match >= 20) +
                          (match >= 48);
    const int depth_bin = (depth > 1) + (depth > 2) + (depth > 7);
    const int group = ((heat * 2 + (drafted >= 0)) * kMatchBins + match_bin) * 2 +
                      (longest >= match + kRivalLead);
    return group * kGroupCells + 1 + draft_bin * kDepthBins + depth_bin;
  }
};

// What a tree keeps of a node, to learn from its outcome.
struct Promise {
  int cell;  // negative at the root and in filler
  int prior, of_cell;  // its chance before that cell's correction, and after it
};

__device__ __forceinline__ int group_of(int cell) { return cell - cell % kGroupCells; }

__device__ __forceinline__ int level_of(const Promise& promise) {
  const int thousandths = promise.of_cell * 1000 / kOne;
  const int level = (thousandths >= 100) + (thousandths >= 300) + (thousandths >= 500) +
                    (thousandths >= 700) + (thousandths >= 850) + (thousandths >= 950) +
                    (thousandths >= 985);
  return kHeats * kHeatCells + promise.cell / kHeatCells * kLevels + level;
}

// Seen over promised, of acceptances and of misses.
struct Correction {
  float hit = 1, miss = 1;

  // From counts that start at this one, as if they had seen `weight` of it.
  __device__ Correction refined(Counts own, float weight) const {
    return {(own.came + weight * hit) / (own.promised + weight),
            (own.nodes - own.came + weight * miss) / (own.nodes - own.promised + weight)};
  }

  __device__ float of(float chance) const {
    return fminf(chance * hit / (chance * hit + (1 - chance) * miss), kHighestChance);
  }
};

__device__ __forceinline__ float chance(const Features& features, const Counts* counts,
                                        Promise& promise) {
  const int cell = features.cell();
  const Correction of_group = Correction().refined(counts[group_of(cell)], kGroupWeight);
  const float prior = features.prior();
  const float of_cell = of_group.refined(counts[cell], kCellWeight).of(prior);
  promise = {cell, int(prior * kOne + 0.5f), int(of_cell * kOne + 0.5f)};
  return Correction().refined(counts[level_of(promise)], kCellWeight).of(of_cell);
}

struct LearnParams {
  const int64_t *tokens, *parents, *depths;  // [batch, nodes]
  const Promise* promises;                   // [batch, nodes]
  const int64_t *path, *emitted;             // [batch, max_length]
  int batch, nodes, max_length;
  Counts* counts;  // [kCells]
};

// One block. The target's pick at a parent judges all of its children, verified or not.
__global__ void __launch_bounds__(kThreads) ddtree_learn(LearnParams p) {
  for (int at = threadIdx.x; at < p.batch * p.nodes; at += kThreads) {
    const Promise promise = p.promises[at];
    if (promise.cell < 0 || p.depths[at] > p.max_length) continue;
    const int64_t place = int64_t{at / p.nodes} * p.max_length + p.depths[at] - 1;
    if (p.path[place] != p.parents[at]) continue;
    const auto count = [&](int cell, int promised) {
      atomicAdd(&p.counts[cell].nodes, kOne);
      atomicAdd(&p.counts[cell].promised, promised);
      if (p.emitted[place] == p.tokens[at]) atomicAdd(&p.counts[cell].came, kOne);
    };
    count(group_of(promise.cell), promise.prior);
    count(promise.cell, promise.prior);
    count(level_of(promise), promise.of_cell);
  }
  __syncthreads();
  for (int cell = threadIdx.x; cell < kCells; cell += kThreads) {
    const Counts counts = p.counts[cell];
    if (counts.nodes > kMemory) {
      p.counts[cell] = {counts.nodes / 2, counts.promised / 2, counts.came / 2};
    }
  }
}

}  // namespace ddtree::tree
