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
INLINE Vec load_int_pairs(const int8_t* p) { return vreinterpretq_f32_s16(vmovl_s8(vld1_s8(p))); }
INLINE Vec add_int_products(Vec sums, Vec a, Vec b) {
  const int16x8_t x = vreinterpretq_s16_f32(a), y = vreinterpretq_s16_f32(b);
  const int32x4_t low = vmull_s16(vget_low_s16(x), vget_low_s16(y)), high = vmull_high_s16(x, y);
  return vreinterpretq_f32_s32(vaddq_s32(vreinterpretq_s32_f32(sums), vpaddq_s32(low, high)));
}

#include "kernels.h"

}  // namespace outrider::neon
#endif
