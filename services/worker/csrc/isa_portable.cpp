// For any little-endian 64-bit CPU: the compiler maps these vectors to what the baseline has.
#include "common.h"

namespace outrider::portable {

using Vec = float __attribute__((vector_size(16)));
constexpr bool kPairProducts = false;
constexpr int kTileRows = 2;
constexpr int tile_panels(int rows) { return rows == 1 ? 2 : 1; }
constexpr int streamed_panels(int rows) { return tile_panels(rows); }

INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
INLINE Vec load(const F16* p) { return Vec{widen(p[0]), widen(p[1]), widen(p[2]), widen(p[3])}; }
INLINE Vec load(const Bf16* p) { return Vec{widen(p[0]), widen(p[1]), widen(p[2]), widen(p[3])}; }

#include "kernels.h"

}  // namespace outrider::portable
