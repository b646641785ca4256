// Sixteen dimensions of sixteen rows of outputs in a warp's registers.
#pragma once

namespace ddtree::split {

constexpr int kSpanDims = 16;

// Two MMA C fragments. With 16-bit values they hold a span's low and high eight dimensions; with
// fp8, its even and odd ones, because the transposing load moves pairs of bytes.
using Span = float[2][4];

}  // namespace ddtree::split
