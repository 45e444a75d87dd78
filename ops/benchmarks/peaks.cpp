// Prints, as JSON, the most that this machine can read and multiply on that many threads.
// It is compiled for the CPU that it runs on.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#if defined(__AMX_BF16__)
#include "../../services/worker/csrc/amx.h"
#endif

namespace {

// Each multiplication is {an instruction that adds to %0, the products that it takes for a lane}.
#if defined(__aarch64__)
#define REGISTER "w"
#define FLOATS "fmla %0.4s, %1.4s, %1.4s", 1
constexpr int kBytes = 16, kChains = 24;
#else
#define REGISTER "v"
#define FLOATS "vfmadd231ps %1, %1, %0", 1
#if defined(__AVX512F__)
constexpr int kBytes = 64, kChains = 24;
#else
constexpr int kBytes = 32, kChains = 12;
#endif
#endif

#if defined(__AVX512BF16__)
#define HALVES "vdpbf16ps %1, %1, %0", 2
#else
#define HALVES FLOATS
#endif

#if defined(__AVX512VNNI__)
#define BYTES "vpdpbusd %1, %1, %0", 4
#elif defined(__AVXVNNI__)
#define BYTES "%{vex%} vpdpbusd %1, %1, %0", 4
#elif defined(__ARM_FEATURE_DOTPROD)
#define BYTES "sdot %0.4s, %1.16b, %1.16b", 4
#elif defined(__x86_64__)  // Widening the sums of its 16-bit products takes a second multiply.
#define BYTES "vpmaddubsw %1, %1, %0\n\tvpmaddwd %1, %0, %0", 4
#else
#define BYTES FLOATS
#endif

using Vec = int __attribute__((vector_size(kBytes)));
constexpr long kRounds = 4'000'000, kRead = 256 << 20, kHugePage = 2 << 20;

template <class Body>
double best_seconds(int threads, const Body& body) {
  double best = 1e9;
  for (int attempt = 0; attempt < 15; ++attempt) {
    std::vector<std::thread> all;
    const auto start = std::chrono::steady_clock::now();
    for (int thread = 0; thread < threads; ++thread) all.emplace_back(body, thread);
    for (auto& thread : all) thread.join();
    best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

#define RATE(threads, multiplication) RATE_OF(threads, multiplication)
#define RATE_OF(threads, instruction, products)                                                 \
  (2.0 * products * kBytes / 4 * kChains * kRounds * threads / best_seconds(threads, [](int) {  \
     Vec sums[kChains] = {}, factor = {};                                                       \
     for (long round = 0; round < kRounds; ++round) {                                           \
       _Pragma("GCC unroll 32") for (int i = 0; i < kChains; ++i)                               \
           asm volatile(instruction : "+" REGISTER(sums[i]) : REGISTER(factor));                \
     }                                                                                          \
   }))

// X is the type of a tile's inputs. Zero without a matrix unit.
#if defined(__AMX_BF16__)
template <class X>
double tile_rate(int threads) {
  using namespace outrider::amx;
  constexpr long kTileRounds = kRounds / 8;
  if (!ask_for_tiles()) return 0;
  return 2.0 * 4 * 16 * 16 * (64 / sizeof(X)) * kTileRounds * threads / best_seconds(threads, [](int) {
    shape_tiles({16, 16, 16, 16, 16, 16, 16, 16});
    for (long round = 0; round < kTileRounds; ++round) {
      multiply_tiles<0, 4, 6, X>(), multiply_tiles<1, 4, 7, X>();
      multiply_tiles<2, 5, 6, X>(), multiply_tiles<3, 5, 7, X>();
    }
  });
}
#define TILE_RATE(threads, X) tile_rate<X>(threads)
#else
#define TILE_RATE(threads, X) 0.0
#endif

// Some CPUs read several streams faster than one, and some gain from a prefetch.
template <int kStreams, int kAhead>
double bandwidth(int threads, const char* data) {
  constexpr int kPasses = 4;
  const long each = kRead / threads / kStreams / 4096 * 4096 - 1024;
  return kPasses * each * kStreams * threads / best_seconds(threads, [&](int thread) {
    const char* own = data + thread * kStreams * each;
    Vec sum = {};
    for (int pass = 0; pass < kPasses; ++pass) {
      for (long at = 0; at < each; at += 64) {
        for (int stream = 0; stream < kStreams; ++stream) {
          const char* line = own + stream * each + at;
          if (kAhead) __builtin_prefetch(line + kAhead, 0, 2);
          for (int i = 0; i < 64; i += kBytes) sum += *(const Vec*)(line + i);
        }
      }
      asm volatile("" : "+" REGISTER(sum) : : "memory");
    }
  });
}

}  // namespace

int main(int, char** words) {
  const int threads = std::atoi(words[1]);
  char* data = static_cast<char*>(std::aligned_alloc(kHugePage, kRead));
#ifdef MADV_HUGEPAGE
  madvise(data, kRead, MADV_HUGEPAGE);
#endif
  std::memset(data, 1, kRead);
  const double read = std::max({bandwidth<1, 0>(threads, data), bandwidth<1, 2048>(threads, data),
                                bandwidth<2, 1024>(threads, data), bandwidth<4, 0>(threads, data),
                                bandwidth<4, 512>(threads, data)});
  const double floats = RATE(threads, FLOATS), halves = RATE(threads, HALVES);
  std::printf("{\"bytes_per_s\": %g, \"float_ops\": %g, \"half_ops\": %g, \"byte_ops\": %g}\n", read,
              floats, std::max({floats, halves, TILE_RATE(threads, outrider::Bf16)}),
              std::max(RATE(threads, BYTES), TILE_RATE(threads, int8_t)));
}
