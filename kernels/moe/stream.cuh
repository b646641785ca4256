// A warp's own ring of asynchronous copies, which runs on from one job into the next.
//
// No warp waits for another, so the weights keep arriving while any of them computes. The inputs
// take the ring too: a plain load would queue behind all the copies that are in flight.
#pragma once

#include "jobs.cuh"
#include "product.cuh"

namespace ddtree::moe {

template <int kChunks>
struct Stage {
  uint4 words[kChunks][2][ptx::kWarpSize], scales[kChunks * 8];
  uint4 inputs[4 * kJobRoutes];  // the 8 x 8 matrices of an MMA's right side
};

// `count` groups of one chunk, from `group` of `job` on, and then in every `job_stride`th job.
struct Course {
  int chunk, job, group, count, job_stride;
};

// Rows of bf16 values, each shared by `routes_a_row` routes.
struct Inputs {
  const uint4* rows;
  int routes_a_row;
};

// Its `kChunks` chunks lie evenly over the outputs: gate's and up's, or one of down's.
template <int kChunks, int kStages>
class Stream {
 public:
  using Ring = Stage<kChunks>[kStages];

  __device__ __forceinline__ Stream(const Projection& weights, const Inputs& inputs,
                                    const Jobs& jobs, const Course& course, Ring& ring)
      : weights_(weights),
        inputs_(inputs),
        jobs_(jobs),
        course_(course),
        ring_(ring),
        ahead_(course) {}

  // Calls `finish(job, is_whole, product)` after the course's last group of each job.
  template <typename Finish>
  __device__ __forceinline__ void run(Finish finish) {
    if (course_.count <= 0) return;
    aim();
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) fetch(ring_[stage]);
    int stage = 0, first = course_.group;
    for (int job = course_.job, left = course_.count; left > 0; job += course_.job_stride) {
      const int groups = min(left, weights_.groups - first);
      Product<kChunks> product;
#pragma unroll 1
      for (int group = 0; group < groups; ++group) {
        const Operands<kChunks> operands = take(ring_[stage]);
        fetch(ring_[stage]);
        stage = stage + 1 < kStages ? stage + 1 : 0;
        product.add(operands);
      }
      finish(job, groups == weights_.groups, product);
      left -= groups;
      first = 0;
    }
  }

 private:
  static __device__ __forceinline__ int lane() { return threadIdx.x % ptx::kWarpSize; }
  __device__ __forceinline__ int chunks_apart() const { return weights_.chunks / kChunks; }

  // Points this lane's copies at the job and group that come next.
  __device__ __forceinline__ void aim() {
    const Job job = jobs_[ahead_.job];
    const int64_t group = int64_t{job.expert} * weights_.groups + ahead_.group;
    const int row = job.route(lane() % kJobRoutes) / inputs_.routes_a_row;
    const int chunk_of_scales = ahead_.chunk + lane() / 8 % kChunks * chunks_apart();
    words_ =
        weights_.words + (2 * group * weights_.chunks + ahead_.chunk) * ptx::kWarpSize + lane();
    scales_ = weights_.scales + (group * weights_.chunks + chunk_of_scales) * 8 + lane() % 8;
    input_ = inputs_.rows + (row * weights_.groups + ahead_.group) * 4 + lane() / kJobRoutes;
    has_no_route_ = lane() % kJobRoutes >= job.size;
  }

  __device__ __forceinline__ void fetch(Stage<kChunks>& into) {
    if (ahead_.count > 0) {
#pragma unroll
      for (int at = 0; at < 2 * kChunks; ++at) {
        const int chunks = at / 2 * chunks_apart() + at % 2 * weights_.chunks;
        ptx::stream_async(into.words[at / 2][at % 2] + lane(), words_ + chunks * ptx::kWarpSize);
      }
      if (lane() < 8 * kChunks) ptx::stream_async(into.scales + lane(), scales_);
      ptx::copy_async(into.inputs + lane(), input_, has_no_route_);
      words_ += 2 * weights_.chunks * ptx::kWarpSize;
      scales_ += weights_.chunks * 8;
      input_ += 4;
      if (--ahead_.count > 0 && ++ahead_.group == weights_.groups) {
        ahead_.job += ahead_.job_stride;
        ahead_.group = 0;
        aim();
      }
    }
    ptx::end_copy_group();
  }

  static __device__ __forceinline__ Operands<kChunks> take(const Stage<kChunks>& from) {
    ptx::wait_for_copy_groups<kStages - 1>();
    __syncwarp();
    Operands<kChunks> operands;
    operands.inputs = ptx::load_matrices(from.inputs + lane());
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      operands.words[c][0] = from.words[c][0][lane()];
      operands.words[c][1] = from.words[c][1][lane()];
      operands.scales[c] = from.scales[8 * c + lane() / 4];
    }
    __syncwarp();
    return operands;
  }

  const Projection& weights_;
  const Inputs inputs_;
  const Jobs& jobs_;
  const Course course_;
  Ring& ring_;
  Course ahead_;  // what is still to be fetched
  const uint4 *words_, *scales_, *input_;
  bool has_no_route_;
};

}  // namespace ddtree::moe
