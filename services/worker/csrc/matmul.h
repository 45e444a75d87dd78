// Matrix products over packed weights.
//
// A matrix lies in panels of 16 output columns, [panel][k][16], so vector lanes are columns and an
// output is one multiply-add chain over k ascending. bfloat16 interleaves two values of k,
// [panel][k / 2][16][2]: a shift widens one of them and a mask the other.

constexpr int kPanel = 16;
constexpr int kPanelVectors = kPanel / kLanes;
constexpr int kMaxTilePanels = 4;  // Matrices are padded to a multiple of this many panels.

template <class W>
constexpr int kInterleave = std::is_same_v<W, Bf16> ? 2 : 1;

template <class W>
constexpr Int panel_size(Int depth) { return round_up(depth, kInterleave<W>) * kPanel; }

template <class W>
constexpr Int panel_index(Int k, Int column) {
  return (k / kInterleave<W> * kPanel + column) * kInterleave<W> + k % kInterleave<W>;
}

INLINE Vec first_of(Bits pairs) { return (Vec)(pairs << 16); }
INLINE Vec second_of(Bits pairs) { return (Vec)(pairs & 0xffff0000u); }

// R rows by P panels of sums, held in registers.
template <int R, int P>
struct Tile {
  static constexpr int kVectors = P * kPanelVectors;
  Vec sums[R][kVectors];

  INLINE void load_from(const float* from, Int stride) {
    UNROLL for (int r = 0; r < R; ++r)
      UNROLL for (int c = 0; c < kVectors; ++c) sums[r][c] = load(from + r * stride + c * kLanes);
  }

  INLINE void clear() {
    UNROLL for (int r = 0; r < R; ++r)
      UNROLL for (int c = 0; c < kVectors; ++c) sums[r][c] = Vec{};
  }

  INLINE void store_to(float* to, Int stride) const {
    UNROLL for (int r = 0; r < R; ++r)
      UNROLL for (int c = 0; c < kVectors; ++c) store(to + r * stride + c * kLanes, sums[r][c]);
  }

  // sums[r][c] += x[r * stride] * weights(c). The shorter side waits in registers.
  template <class Weights>
  INLINE void add(const float* x, Int stride, const Weights& weights) {
    if constexpr (R < kVectors) {
      Vec factors[R];
      UNROLL for (int r = 0; r < R; ++r) factors[r] = splat(x[r * stride]);
      UNROLL for (int c = 0; c < kVectors; ++c) {
        const Vec w = weights(c);
        UNROLL for (int r = 0; r < R; ++r) sums[r][c] = fma(factors[r], w, sums[r][c]);
      }
    } else {
      Vec w[kVectors];
      UNROLL for (int c = 0; c < kVectors; ++c) w[c] = weights(c);
      UNROLL for (int r = 0; r < R; ++r) {
        const Vec factor = splat(x[r * stride]);
        UNROLL for (int c = 0; c < kVectors; ++c) sums[r][c] = fma(factor, w[c], sums[r][c]);
      }
    }
  }

  // sums += x times the panels, where x's element (r, k) lies at r * stride + k * step.
  // fetch(i) is called as element i of each panel is read, to prefetch what comes later.
  template <class X, class W, class Fetch>
  INLINE void multiply(const X* x, Int stride, Int step, const W* const* from, Int depth,
                       const Fetch& fetch) {
    constexpr int kStep = kInterleave<W>;
    const W* panels[P];
    UNROLL for (int p = 0; p < P; ++p) panels[p] = from[p];
    const auto at = [&](Int i, int c) __attribute__((always_inline)) {
      return panels[c / kPanelVectors] + i + c % kPanelVectors * kLanes * kStep;
    };
    const Int end = depth / kStep * kStep * kPanel;
    for (Int i = 0; i < end; i += kStep * kPanel, x += kStep * step) {
      fetch(i);
      if constexpr (std::is_same_v<X, Bf16>) {
        Vec w[kVectors];
        UNROLL for (int c = 0; c < kVectors; ++c) w[c] = (Vec)load_bits(at(i, c));
        UNROLL for (int r = 0; r < R; ++r)
          UNROLL for (int c = 0; c < kVectors; ++c)
            sums[r][c] = add_pair_products(sums[r][c], x + r * stride, w[c]);
      } else if constexpr (kStep == 2) {
        add(x, stride, [&](int c) { return first_of(load_bits(at(i, c))); });
        asm("" ::: "memory");  // Load them again, rather than hold them and run out of registers.
        add(x + step, stride, [&](int c) { return second_of(load_bits(at(i, c))); });
      } else {
        add(x, stride, [&](int c) { return load(at(i, c)); });
      }
    }
    if constexpr (kStep == 2 && std::is_same_v<X, float>) {
      if (depth % 2) add(x, stride, [&](int c) { return first_of(load_bits(at(end, c))); });
    }
  }
};

struct Linear {
  const float* x;  // [rows, depth]
  Int x_stride;
  const void* weights;
  DType type;
  const float* bias;  // [columns]; zeros for a layer without one
  float* out;         // [rows, columns]
  Int rows, depth, columns;  // Columns include the padding.
};

template <class X, class W>
void multiply_all(Pool& pool, const Linear& a, const X* x, Int x_stride, Int depth) {
  // A thread keeps a block of rows in its L2 cache while the panels stream past.
  constexpr Int kBlockBytes = 300 << 10;
  const Int fitting = std::max<Int>(kTileRows, kBlockBytes / (depth * sizeof(X)));
  const Int block_rows = round_up(ceil_div(a.rows, ceil_div(a.rows, fitting)), kTileRows);
  const Int strip_panels = a.rows <= kTileRows ? streamed_panels(a.rows) : tile_panels(kTileRows);
  const Int strips = a.columns / (strip_panels * kPanel);
  const Int size = panel_size<W>(depth);
  // One tile is bound by memory, and fetches just ahead of itself. Several have time to spare, and
  // each fetches its share of the next strip, so that memory is read at an even pace.
  const Int ahead = a.rows <= kTileRows ? 2048 / strip_panels : strip_panels * size * sizeof(W);
  pool.parallel(ceil_div(a.rows, block_rows) * strips, [&](Int task) {
    const Int top = task / strips * block_rows, left = task % strips * strip_panels;
    const Int rows = std::min(block_rows, a.rows - top);
    for_row_tiles(rows, [&](Int first, auto height) {
      constexpr int R = decltype(height)::value;
      const auto run = [&](auto width) {
        constexpr int P = decltype(width)::value;
        const W* panels[P];
        for (int p = 0; p < P; ++p) panels[p] = (const W*)a.weights + (left + p) * size;
        Int fetched = ahead + size * sizeof(W) * first / rows;
        const Int pace = ceil_div(kInterleave<W> * kPanel * sizeof(W) * R, rows);
        Tile<R, P> tile;
        tile.load_from(a.bias + left * kPanel, 0);
        tile.multiply(x + (top + first) * x_stride, x_stride, 1, panels, depth, [&](Int) {
          UNROLL for (int p = 0; p < P; ++p) prefetch(panels[p], fetched);
          fetched += pace;
        });
        tile.store_to(a.out + (top + first) * a.columns + left * kPanel, a.columns);
      };
      if (a.rows <= kTileRows) run(std::integral_constant<int, streamed_panels(R)>{});
      else run(std::integral_constant<int, tile_panels(kTileRows)>{});
    });
  });
}

// Widens values `first` .. `first + count` of k in one panel, to [count][16].
template <class W>
INLINE void widen_panel(const W* panel, Int first, Int count, float* to) {
  const W* from = panel + first * kPanel;
  if constexpr (kInterleave<W> == 2) {
    for (Int i = 0; i < count * kPanel; i += 2 * kPanel) {
      UNROLL for (int c = 0; c < kPanel; c += kLanes) {
        const Bits pairs = load_bits(from + i + 2 * c);
        store(to + i + c, first_of(pairs));
        store(to + i + kPanel + c, second_of(pairs));
      }
    }
  } else {
    for (Int i = 0; i < count * kPanel; i += kLanes) store(to + i, load(from + i));
  }
}

// For many rows: a stretch of each strip is widened once, and stays in the L1 cache for all tiles.
template <class W>
void multiply_widened(Pool& pool, const Linear& a) {
  constexpr int P = tile_panels(kTileRows);
  constexpr Int kDepth = 384 / P;
  constexpr Int kBlockBytes = 200 << 10;
  const Int fitting = std::max<Int>(8 * kTileRows, kBlockBytes / (a.depth * sizeof(float)));
  const Int block_rows = round_up(ceil_div(a.rows, ceil_div(a.rows, fitting)), kTileRows);
  const Int strips = a.columns / (P * kPanel), size = panel_size<W>(a.depth);
  pool.parallel(ceil_div(a.rows, block_rows) * strips, [&](Int task) {
    const Int top = task / strips * block_rows, left = task % strips * P;
    const Int rows = std::min(block_rows, a.rows - top);
    alignas(64) float widened[P][kDepth * kPanel];
    const W* strip = (const W*)a.weights + left * size;
    const float* panels[P];
    for (int p = 0; p < P; ++p) panels[p] = widened[p];
    const char* next = (const char*)(strip + P * size);
    const Int pace = ceil_div(P * kPanel * sizeof(W), ceil_div(rows, kTileRows));
    for (Int k = 0; k < a.depth; k += kDepth) {
      const Int count = std::min(kDepth, a.depth - k);
      for (int p = 0; p < P; ++p) widen_panel(strip + p * size, k, count, widened[p]);
      for_row_tiles(rows, [&](Int first, auto height) {
        Tile<decltype(height)::value, P> tile;
        float* out = a.out + (top + first) * a.columns + left * kPanel;
        if (k == 0) tile.load_from(a.bias + left * kPanel, 0);
        else tile.load_from(out, a.columns);
        for (const char* end = next + count * pace; next < end; next += 64) prefetch(next);
        tile.multiply(a.x + (top + first) * a.x_stride + k, a.x_stride, 1, panels, count, [](Int) {});
        tile.store_to(out, a.columns);
      });
    }
  });
}

template <class W>
void linear_as(Pool& pool, const Linear& a) {
  if constexpr (kPairProducts && std::is_same_v<W, Bf16>) {
    const Int depth = round_up(a.depth, 2);
    W* rounded = static_cast<W*>(scratch(a.rows * depth * sizeof(W)));
    for_rows(pool, a.rows, depth, [&](Int row) {
      W* to = rounded + row * depth;
      to[depth - 1] = W{};
      for (Int k = 0; k < a.depth; ++k) narrow(a.x[row * a.x_stride + k], to[k]);
    });
    multiply_all<W, W>(pool, a, rounded, depth, depth);
  } else if (a.rows > 6 * kTileRows) {
    multiply_widened<W>(pool, a);
  } else {
    multiply_all<float, W>(pool, a, a.x, a.x_stride, a.depth);
  }
}

inline void linear(Pool& pool, const Linear& a) {
  if (a.rows > 0) with_type(a.type, [&](auto w) { linear_as<decltype(w)>(pool, a); });
}

// Reads rows back out of a packed matrix, so a tied embedding and output head are stored once.
struct Embed {
  const int32_t* ids;
  const void* weights;
  DType type;
  float* out;  // [rows, depth]
  Int rows, depth;
};

inline void embed(Pool& pool, const Embed& a) {
  with_type(a.type, [&](auto w) {
    using W = decltype(w);
    for_rows(pool, a.rows, a.depth * kPanel, [&](Int row) {
      const Int id = a.ids[row];
      const W* panel = (const W*)a.weights + id / kPanel * panel_size<W>(a.depth);
      float* out = a.out + row * a.depth;
      for (Int k = 0; k < a.depth; ++k) out[k] = widen(panel[panel_index<W>(k, id % kPanel)]);
    });
  });
}
