// Attention's two products with a block of keys, in register tiles.
//
// Any other way to make them has these members, and Number, kRoomRows, weigh and open as Values does:
//   Stored         the cache's type
//   kRows          the most queries in a tile
//   kTaskQueries   those that share one pass over the keys
//   for_tiles      cuts queries into tiles: body(first, rows)
//   score          scores[rows, kKeyBlock] = q times the keys, at least where a row sees them
//   sum            sums[rows, width] += each row's weights times the values that it sees

template <class W>
struct RegisterProducts : Values<W> {
  using Stored = W;
  using V = Values<W>;
  using Number = typename V::Number;
  static constexpr Int kRows = kTileRows, kTaskQueries = 12 * kRows;

  template <class Body>
  static INLINE void for_tiles(Int count, const Body& body) { for_row_tiles(count, body); }

  template <int R>
  INLINE void score(std::integral_constant<int, R>, const Span* seen, const Number* q, Int dim,
                    const W* const* panels, float* scores, Lookahead& ahead) const {
    constexpr int P = tile_panels(R);
    for (Int p = seen[0].from / (P * kPanel) * P; p * kPanel < seen[R - 1].to; p += P) {
      ahead.beside<P>([&](const auto& fetch) {
        Tile<R, P> tile;
        tile.clear();
        tile.multiply(q, dim, 1, panels + p, dim, fetch);
        tile.store_to(scores + p * kPanel, kKeyBlock);
      });
    }
  }

  template <int R>
  INLINE void sum(std::integral_constant<int, R>, const Span* seen, const Number* weights, float* sums,
                  Int width, Lookahead& ahead) const {
    const V& values = *this;
    const Int common = round_up(seen[R - 1].from, V::kGrain);
    const Span all{common, std::max(common, seen[0].to / V::kGrain * V::kGrain)};
    const auto alone = [&](int r, Int from, Int to) {
      if (from >= to) return;
      add_values<1, tile_panels(1)>(values, weights + r * kKeyBlock, from, to, sums + r * width, width, ahead);
    };
    for (int r = 0; r < R; ++r) alone(r, seen[r].from, std::min(all.from, seen[r].to));
    add_values<R, tile_panels(R)>(values, weights, all.from, all.to, sums, width, ahead);
    for (int r = 0; r < R; ++r) alone(r, all.to, seen[r].to);
  }
};
