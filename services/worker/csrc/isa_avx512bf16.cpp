#if defined(__x86_64__)
#include <immintrin.h>

#include "common.h"

BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,avx512vnni")
namespace outrider::avx512bf16 {

#include "avx512.h"

// Matmuls with bfloat16 weights round their inputs to bfloat16 too, and multiply them in pairs.
constexpr bool kPairProducts = true;
constexpr int streamed_panels(int) { return 1; }  // One sequential read for each thread.

INLINE Vec add_pair_products(Vec sum, const Bf16* pair, Vec weight_pairs) {
  int32_t both;
  std::memcpy(&both, pair, sizeof both);
  return _mm512_dpbf16_ps(sum, (__m512bh)_mm512_set1_epi32(both), (__m512bh)weight_pairs);
}

INLINE Ints add_int_products(Ints sums, Vec a, Vec b) {
  return (Ints)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
}

#include "kernels.h"

}  // namespace outrider::avx512bf16
END_TARGET
#endif
