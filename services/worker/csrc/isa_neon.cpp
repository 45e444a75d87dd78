#if defined(__aarch64__)
#include <arm_neon.h>

#include "common.h"

namespace outrider::neon {

using Vec = float __attribute__((vector_size(16)));
constexpr bool kPairProducts = false;
constexpr int kTileRows = 4;
constexpr int tile_panels(int rows) { return rows <= 2 ? 2 : 1; }
constexpr int streamed_panels(int rows) { return tile_panels(rows); }

INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
INLINE Vec load(const F16* p) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&p->bits))); }
INLINE Vec load(const Bf16* p) { return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(&p->bits), 16)); }

#include "kernels.h"

}  // namespace outrider::neon
#endif
