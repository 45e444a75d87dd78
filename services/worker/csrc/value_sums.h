// Attention's weighted sums of a block's values, in the two ways that they can be multiplied.
//
// Each way has the Number type of its queries and weights, and these members:
//   kGrain       keys that are multiplied together; a range of keys is cut only between such groups
//   weigh        returns exp(exponents), and stores those weights as Numbers
//   open         takes a new block, and may lay its values out in `room`
//   add          a tile of sums += weights[R, from .. to] times those keys' values
// A query never touches a value that it does not see, since a zero weight would not hide a NaN.

template <class W>
struct FloatValues {
  using Number = float;
  static constexpr Int kGrain = 1, kRoomRows = 0;
  const W* const* rows;

  static INLINE Vec weigh(Vec exponents, float* to) {
    const Vec weights = exp(exponents);
    store(to, weights);
    return weights;
  }

  INLINE void open(const W* const* values, Int, Int, W*, Lookahead&) { rows = values; }

  template <int R, int P, class Fetch>
  INLINE void add(Tile<R, P>& tile, const float* weights, Int from, Int to, Int column,
                  const Fetch& fetch) const {
    for (Int key = from; key < to; ++key) {
      const W* row = rows[key] + column;
      fetch();
      tile.add(weights + key, kKeyBlock, [&](int c) { return load(row + c * kLanes); });
    }
  }
};

// Values of neighbouring keys are interleaved, as a bfloat16 panel's are.
template <class W>
struct PairedValues {
  using Number = Bf16;
  static constexpr Int kGrain = 2, kRoomRows = kKeyBlock;
  const W* pairs;  // [key / 2][width][2]
  Int width;

  static INLINE Vec weigh(Vec exponents, W* to) {
    const Vec weights = rough_exp(exponents, W{});
    store(to, weights);
    return weights;
  }

  INLINE void open(const W* const* values, Int count, Int row_width, W* room, Lookahead& ahead) {
    pairs = room, width = row_width;
    for (Int key = 0; key < count; key += 2) {
      const W *even = values[key], *odd = values[std::min(key + 1, count - 1)];
      ahead.step<2>();
      for (Int c = 0; c < row_width; c += kLanes, room += 2 * kLanes)
        store((float*)room, load_interleaved(even + c, odd + c));
    }
  }

  template <int R, int P, class Fetch>
  INLINE void add(Tile<R, P>& tile, const Bf16* weights, Int from, Int to, Int column,
                  const Fetch& fetch) const {
    const auto add_pair = [&](Int key, uint32_t seen) __attribute__((always_inline)) {
      const W* row = pairs + key * width + 2 * column;
      tile.add_pairs(weights + key, kKeyBlock,
                     [&](int c) { return (Vec)(load_bits(row + 2 * c * kLanes) & seen); });
    };
    if (from % 2) add_pair(from++ - 1, 0xffff0000);
    for (; from + 2 <= to; from += 2) fetch(), add_pair(from, 0xffffffff);
    if (from < to) add_pair(from, 0x0000ffff);
  }
};

template <class W>
using Values = std::conditional_t<kPairProducts && std::is_same_v<W, Bf16>, PairedValues<W>, FloatValues<W>>;

// sums[R, width] += weights[R, from .. to] times those keys' values, from column `column` on.
template <int R, int P, class V>
void add_values(const V values, const typename V::Number* weights, Int from, Int to, float* sums,
                Int width, Lookahead& ahead, Int column = 0) {
  if (from >= to) return;
  for (; column + P * kPanel <= width; column += P * kPanel) {
    ahead.beside<ceil_div(P, 2)>([&](const auto& fetch) {
      Tile<R, P> tile;
      tile.load_from(sums + column, width);
      values.add(tile, weights, from, to, column, fetch);
      tile.store_to(sums + column, width);
    });
  }
  if constexpr (P > 1) {
    if (column < width) add_values<R, 1>(values, weights, from, to, sums, width, ahead, column);
  }
}
