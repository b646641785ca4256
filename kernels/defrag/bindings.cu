// The defragmentation kernels' entry points. They allocate nothing and never wait.
#include <utility>

#include "../binding.cuh"
#include "permute.cuh"
#include "slot_lists.cuh"

namespace ddtree::defrag {
namespace {

// layers [count, 3] int64; moves [2, count] int32, sources and then targets.
void permute_rows(TensorView layers, int widest_row_bytes, TensorView moves, bool backward,
                  int64_t stream) {
  if (moves.size(1) > kMostMoves) check(cudaErrorInvalidValue);
  const int slab_bytes = kSlabColumns * sizeof(uint4);
  const dim3 grid((widest_row_bytes + slab_bytes - 1) / slab_bytes, layers.size(0));
  const int32_t *sources = data<int32_t>(moves), *targets = sources + moves.stride(0);
  if (backward) std::swap(sources, targets);
  launch_grid(ddtree_permute_rows, grid, kPermuteThreads, stream, data<Layer>(layers), sources,
              targets, int(moves.size(1)));
}

// table [count, 4] int64.
template <typename Kernel, typename... Arguments>
void for_each_item(Kernel kernel, TensorView table, int64_t items, int64_t stream,
                   Arguments... arguments) {
  const SlotLists all = {data<SlotList>(table), int(table.size(0)), items};
  const dim3 grid((items + kListThreads - 1) / kListThreads);
  launch_grid(kernel, grid, kListThreads, stream, all, arguments...);
}

void read_pages(TensorView table, TensorView pages, int64_t stream) {
  for_each_item(ddtree_read_pages, table, pages.size(0), stream, data<int32_t>(pages));
}

void renumber_slots(TensorView table, int64_t entries, TensorView new_pages, int64_t stream) {
  for_each_item(ddtree_renumber, table, entries, stream, data<int32_t>(new_pages),
                uint32_t(new_pages.size(0)));
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(permute_rows, permute_rows);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(read_pages, read_pages);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(renumber_slots, renumber_slots);

}  // namespace ddtree::defrag
