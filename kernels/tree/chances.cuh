// The chance that the target accepts a node once it has accepted the parent, learned while serving.
//
// A node has a prior, and falls in a cell by its features. A cell counts its nodes, the
// acceptances that their priors promised and those that came, and so corrects a prior's odds. Most
// cells fill slowly, so each starts from its group's correction. What they still get wrong at one
// level of chance, that level's own counts correct in turn. The counts are integers, so every
// rank has the same ones in whatever order its threads add.
#pragma once

#include "candidates.cuh"

namespace ddtree::tree {

constexpr int kHeats = 3, kMatchBins = 9, kDraftBins = 8, kDepthBins = 4;
constexpr int kGroupCells = 1 + kDraftBins * kDepthBins;  // the first counts for the whole group
constexpr int kHeatCells = 2 * kMatchBins * 2 * kGroupCells, kLevels = 8, kTenths = 10;
// The counts hold all heats' cells, then their levels, and then their tenths of the scale.
constexpr int kFirstLevel = kHeats * kHeatCells, kFirstTenth = kFirstLevel + kHeats * kLevels;
constexpr int kCells = kFirstTenth + kHeats * kTenths;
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
  int of_path;         // the chance of its whole path, as the tree gave it

  __device__ Promise with(float log_prob) const {
    return {cell, prior, of_cell, int(expf(log_prob) * kOne + 0.5f)};
  }
};

__device__ __forceinline__ int group_of(int cell) { return cell - cell % kGroupCells; }

__device__ __forceinline__ int level_of(const Promise& promise) {
  const int thousandths = promise.of_cell * 1000 / kOne;
  const int level = (thousandths >= 100) + (thousandths >= 300) + (thousandths >= 500) +
                    (thousandths >= 700) + (thousandths >= 850) + (thousandths >= 950) +
                    (thousandths >= 985);
  return kFirstLevel + promise.cell / kHeatCells * kLevels + level;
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
  promise = {cell, int(prior * kOne + 0.5f), int(of_cell * kOne + 0.5f), 0};
  return Correction().refined(counts[level_of(promise)], kCellWeight).of(of_cell);
}

}  // namespace ddtree::tree
