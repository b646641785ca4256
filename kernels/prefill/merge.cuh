// Adds partial results over further keys to the final ones, in place.
#pragma once

#include "../split/merge.cuh"
#include "params.cuh"

namespace ddtree::prefill {

constexpr int kMergeThreads = 256;
constexpr int kRowColumns = kValueDim / split::kColumnDims;

// Token `first_token + i` has row `first_row + i` of `parts` consecutive parts.
struct Run {
  int first_token, tokens;
  int first_part, parts;
  int first_row;
};

struct MergeParams {
  const Run* runs;
  Results results;
  Partials partials;
  int heads;
};

// A thread takes one column of one head of one token of run y.
template <typename T>
__global__ void __launch_bounds__(kMergeThreads, 1)
    ddtree_prefill_merge(const __grid_constant__ MergeParams p) {
  ptx::wait_for_previous_kernel();
  const Run run = p.runs[blockIdx.y];
  const int own = (blockIdx.x * kMergeThreads + threadIdx.x) / kRowColumns;
  const int row = own / p.heads, head = own % p.heads, column = threadIdx.x % kRowColumns;
  split::Merge<T> merge;
  const auto add = [&](const Results& results, int token) {
    const float lse = *results.lse.at(token, head) / split::kLn2;
    merge.rebase(fmaxf(merge.reference, lse));
    merge.add(reinterpret_cast<const uint4*>(results.out.at(token, head))[column], lse);
  };
  if (row < run.tokens) {
    add(p.results, run.first_token + row);
#pragma unroll 4
    for (int part = 0; part < run.parts; ++part) {
      add(p.partials[run.first_part + part], run.first_row + row);
    }
  }
  __syncwarp();  // every column of a row has read its log-sum-exp
  if (row >= run.tokens) return;
  reinterpret_cast<uint4*>(p.results.out.at(run.first_token + row, head))[column] = merge.result();
  if (column == 0) *p.results.lse.at(run.first_token + row, head) = merge.natural_lse();
}

}  // namespace ddtree::prefill
