// The sizes of an attention head.
#pragma once

namespace ddtree::verify {

// A pool row is one key, whose first `ValueDim` dimensions are also its value.
template <int KeyDim, int ValueDim>
struct Geometry {
  static_assert(0 < ValueDim && ValueDim <= KeyDim);
  static constexpr int kKeyDim = KeyDim;
  static constexpr int kValueDim = ValueDim;
  static constexpr int kRopeDim = KeyDim - ValueDim;
};

// Absorbed MLA: a latent of 512, and then 64 of rope.
using Mla = Geometry<576, 512>;

}  // namespace ddtree::verify
