#if defined(__x86_64__)
#include <immintrin.h>

#include "common.h"

BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
namespace outrider::avx512 {

#include "avx512.h"

constexpr bool kPairProducts = false;
constexpr int streamed_panels(int) { return 4; }  // Ice Lake reads four streams faster than one.

#include "kernels.h"

}  // namespace outrider::avx512
END_TARGET
#endif
