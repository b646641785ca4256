// Describes the pool to the copy engine, so that one copy brings a box of consecutive slots.
#pragma once

#include <cudaTypedefs.h>
#include <cuda_runtime.h>

#include "pipeline.cuh"

namespace ddtree::verify::wgmma {

inline cudaError_t map_pool(Params& p) {
  static const auto encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  if (encode == nullptr) return cudaErrorCallRequiresNewerDriver;
  if (p.pool_rows < kBoxRows) return cudaSuccess;  // it holds no box

  const cuuint64_t sizes[] = {kPanelDims, cuuint64_t(p.pool_rows), kPanels};
  const cuuint64_t strides[] = {cuuint64_t(p.pool_row_bytes), kPanelChunks * sizeof(uint4)};
  const cuuint32_t box[] = {kPanelDims, kBoxRows, kPanels}, steps[] = {1, 1, 1};
  const CUresult result =
      encode(&p.pool_map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, const_cast<char*>(p.pool), sizes,
             strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

}  // namespace ddtree::verify::wgmma
