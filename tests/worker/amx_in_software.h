// Stands in for csrc/amx.h, so that any x86 CPU can run those kernels and sanitizers see what the
// tiles read and write. It aborts where the real unit would fault.
#pragma once

#include <cassert>

#include "common.h"

namespace outrider::amx {

struct SoftwareTile {
  int rows;
  uint8_t bytes[16][64];
};
inline thread_local SoftwareTile tiles[8];

inline bool ask_for_tiles() { return true; }

inline void shape_tiles(const uint8_t (&heights)[8]) {
  for (int t = 0; t < 8; ++t) assert(heights[t] <= 16), tiles[t] = {heights[t], {}};
}

template <int T>
void clear_tile() { assert(tiles[T].rows), tiles[T] = {tiles[T].rows, {}}; }

template <int T, class X>
void load_tile(const X* from, Int stride) {
  assert(tiles[T].rows);
  for (int r = 0; r < tiles[T].rows; ++r) std::memcpy(tiles[T].bytes[r], from + r * stride, 64);
}

template <int T, class X>
void stream_tile(const X* from, Int stride) { load_tile<T>(from, stride); }

template <int T, class X>
void store_tile(X* to, Int stride) {
  assert(tiles[T].rows);
  for (int r = 0; r < tiles[T].rows; ++r) std::memcpy(to + r * stride, tiles[T].bytes[r], 64);
}

template <int C, int A, int B, class X>
__attribute__((noinline, no_sanitize("address", "undefined"))) void multiply_tiles() {
  assert(tiles[C].rows && tiles[C].rows == tiles[A].rows && tiles[B].rows == 16);
  constexpr bool kFloats = std::is_same_v<X, Bf16>;
  constexpr int kRun = 4 / sizeof(X);
  std::conditional_t<kFloats, Bf16, int8_t> b[16][16][kRun];
  std::memcpy(b, tiles[B].bytes, sizeof b);
  for (int r = 0; r < tiles[C].rows; ++r) {
    std::conditional_t<kFloats, float, int32_t> sums[16];
    X a[16][kRun];
    std::memcpy(sums, tiles[C].bytes[r], 64), std::memcpy(a, tiles[A].bytes[r], 64);
    for (int k = 0; k < 16; ++k) {
      for (int i = 0; i < kRun; ++i) {
        for (int c = 0; c < 16; ++c) {
          if constexpr (kFloats) sums[c] += widen(a[k][i]) * widen(b[k][c][i]);
          else sums[c] += a[k][i] * b[k][c][i];
        }
      }
    }
    std::memcpy(tiles[C].bytes[r], sums, 64);
  }
}

}  // namespace outrider::amx
