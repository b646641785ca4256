// Reads or renumbers many separate lists of slots in one launch.
#pragma once

#include <cstdint>

namespace ddtree::defrag {

constexpr int kListThreads = 256;

struct SlotList {
  int64_t address;
  int64_t end;  // of its share of the launch's items
  int64_t entry_bytes;
  int64_t page_size;
};

struct SlotLists {
  const SlotList* lists;
  int count;
  int64_t items;

  // Returns the list that has this item, and makes `item` count from that list's start.
  __device__ SlotList find(int64_t& item) const {
    int low = 0, high = count - 1;
    while (low < high) {
      const int middle = (low + high) / 2;
      if (lists[middle].end > item) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    if (low > 0) item -= lists[low - 1].end;
    return lists[low];
  }
};

// Slots fit 32 bits, so the low half of a wider entry is all of it.
__device__ inline uint32_t& entry(const SlotList& list, int64_t index) {
  return *reinterpret_cast<uint32_t*>(list.address + index * list.entry_bytes);
}

__device__ inline int64_t own_item() { return int64_t{blockIdx.x} * kListThreads + threadIdx.x; }

// An item is a page.
__global__ void __launch_bounds__(kListThreads) ddtree_read_pages(SlotLists all, int32_t* pages) {
  int64_t item = own_item();
  if (item >= all.items) return;
  const SlotList list = all.find(item);
  pages[own_item()] = entry(list, item * list.page_size) / uint32_t(list.page_size);
}

// An item is an entry. One that names no page of the pool is left as it is.
__global__ void __launch_bounds__(kListThreads)
    ddtree_renumber(SlotLists all, const int32_t* new_pages, uint32_t pool_pages) {
  int64_t item = own_item();
  if (item >= all.items) return;
  const SlotList list = all.find(item);
  uint32_t& slot = entry(list, item);
  const uint32_t page_size = list.page_size, page = slot / page_size;
  if (page >= pool_pages) return;
  const uint32_t new_page = new_pages[page];
  if (new_page != page) slot = new_page * page_size + slot % page_size;
}

}  // namespace ddtree::defrag
