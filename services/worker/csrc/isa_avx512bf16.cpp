#if defined(__x86_64__)
#include <immintrin.h>

#include "common.h"

BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,avx512vnni")
namespace outrider::avx512bf16 {

#include "avx512bf16.h"

constexpr int streamed_panels(int) { return 1; }  // One sequential read for each thread.
constexpr Int stream_ahead(int) { return 6144; }

#include "kernels.h"

}  // namespace outrider::avx512bf16
END_TARGET
#endif
