// One of the buffers that share a KV pool's slot numbers, as `KvLayers` lists them.
#pragma once

#include <cstdint>

namespace ddtree {

struct Layer {
  int64_t address, rows, row_bytes;
};
static_assert(sizeof(Layer) == 3 * sizeof(int64_t));

}  // namespace ddtree
