// What the tvm-ffi entry points share. sglang_ddtree.ops checks their arguments and selects the
// device before it calls them.
#pragma once

#include <cuda_runtime.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>

namespace ddtree {

using tvm::ffi::TensorView;

inline void check(cudaError_t error) {
  if (error != cudaSuccess) {
    TVM_FFI_THROW(RuntimeError) << "ddtree kernel launch failed: " << cudaGetErrorString(error);
  }
}

template <typename T>
T* data(const TensorView& tensor) {
  return reinterpret_cast<T*>(static_cast<char*>(tensor.data_ptr()) + tensor.byte_offset());
}

template <typename... Parameters, typename... Arguments>
void launch_grid(void (*kernel)(Parameters...), dim3 grid, int threads, int64_t stream,
                 Arguments... arguments) {
  cudaLaunchConfig_t config = {};
  config.gridDim = grid;
  config.blockDim = dim3(threads);
  config.stream = reinterpret_cast<cudaStream_t>(stream);
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace ddtree
