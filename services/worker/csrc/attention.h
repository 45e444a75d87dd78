// Paged, grouped-query attention.
//
// Softmax runs over blocks of keys at fixed positions, so prefill and decode do the same arithmetic.

constexpr Int kKeyBlock = 128;
constexpr Int kBlockPanels = kKeyBlock / kPanel;
constexpr Int kTaskQueries = 12 * kTileRows;  // Query vectors that share one pass over the keys.

struct Attend {
  const float* q;  // [tokens, heads, dim]
  Cache cache;
  const int32_t* slots;    // [rows]
  const int32_t* offsets;  // [rows + 1]
  const int32_t* positions;
  const int32_t* page_table;
  Int table_stride, page_size;
  Int window, first_key;
  const float* sinks;  // [heads], or null
  double scale, gain;  // Of the scores, and of the output.
  float* out;          // [tokens, heads, cache.value_dim]
  Int rows, tokens, heads;
};

// Where one KV head's keys and values lie, for a block of a row's positions.
template <class W>
struct KeyBlock {
  const W* panels[kBlockPanels];
  const W* values[kKeyBlock];

  // Keys that do not fill a group of slots in order are first copied to a panel in `spare`.
  void locate(const Attend& a, const int32_t* pages, Int head, Int start, Int count, W* spare) {
    const Int width = a.cache.width();
    Int slots[kKeyBlock];
    for (Int i = 0, page = start / a.page_size, at = start % a.page_size; i < count; ++i) {
      slots[i] = pages[page] * a.page_size + at;
      const bool follows = i > 0 && at > 0 && slots[i] % kPanel != 0;
      values[i] = follows ? values[i - 1] + width : a.cache.value_row<W>(slots[i], head);
      if (++at == a.page_size) ++page, at = 0;
    }
    for (Int p = 0; p < kBlockPanels; ++p) {
      const Int* group = slots + p * kPanel;
      const Int keys = std::min<Int>(kPanel, count - p * kPanel);
      if (keys <= 0) {  // A wide tile still reads it, and its scores are masked.
        panels[p] = panels[0];
        continue;
      }
      bool in_place = group[0] % kPanel == 0;
      for (Int i = 1; i < keys; ++i) in_place &= group[i] == group[0] + i;
      panels[p] = in_place ? a.cache.key_panel<W>(group[0], head)
                           : copy(a.cache, head, group, keys, spare + p * panel_size<W>(a.cache.dim));
    }
  }

  static const W* copy(const Cache& cache, Int head, const Int* slots, Int keys, W* panel) {
    constexpr int kStep = kInterleave<W>;
    for (Int i = 0; i < keys; ++i) {
      const W* from = cache.key_panel<W>(slots[i], head) + slots[i] % kPanel * kStep;
      for (Int d = 0; d < cache.dim; d += kStep)
        std::memcpy(panel + d * kPanel + i * kStep, from + d * kPanel, kStep * sizeof(W));
    }
    return panel;
  }
};

// The keys of a block that a query sees.
struct Span {
  Int from, to;
};

// A query's softmax so far: its weights are exp(score - peak), and `total` sums them by lane.
struct Softmax {
  Vec total;
  float peak;

  // Turns a block's scores into weights, and rescales what earlier blocks left in `sums`.
  INLINE void add_block(float* scores, Span seen, float* sums, Int width) {
    if (seen.from >= seen.to) return;
    const Int begin = seen.from / kLanes * kLanes, end = round_up(seen.to, kLanes);
    for (Int i = begin; i < seen.from; ++i) scores[i] = -kInfinity;
    for (Int i = seen.to; i < end; ++i) scores[i] = -kInfinity;
    Vec peaks = splat(peak);
    for (Int i = begin; i < end; i += kLanes) peaks = max(peaks, load(scores + i));
    const float raised = max_lanes(peaks);
    if (raised != peak) {
      const Vec decay = exp(splat(peak - raised));
      total *= decay;
      for (Int d = 0; d < width; d += kLanes) store(sums + d, load(sums + d) * decay);
      peak = raised;
    }
    Vec sum = total;
    for (Int i = begin; i < end; i += kLanes) {
      const Vec weights = exp(load(scores + i) - raised);
      store(scores + i, weights);
      sum += weights;
    }
    total = sum;
  }
};

// sums[R, width] += weights[R, from .. to] times those keys' values, from column `column` on.
template <int R, int P, class W>
void add_values(const float* weights, const W* const* values, Int from, Int to, float* sums,
                Int width, Int column = 0) {
  for (; column + P * kPanel <= width; column += P * kPanel) {
    Tile<R, P> tile;
    tile.load_from(sums + column, width);
    for (Int key = from; key < to; ++key) {
      const W* row = values[key] + column;
      tile.add(weights + key, kKeyBlock, [&](int c) { return load(row + c * kLanes); });
    }
    tile.store_to(sums + column, width);
  }
  if constexpr (P > 1) add_values<R, 1>(weights, values, from, to, sums, width, column);
}

// One KV head's queries for the tokens first .. first + count of one row.
template <class W>
void attend_tokens(const Attend& a, Int row, Int head, Int first, Int count) {
  const Int dim = a.cache.dim, width = a.cache.width(), group = a.heads / a.cache.heads;
  const Int queries = count * group, position = a.positions[first];
  const Int floats = queries * (round_up(dim, kPanel) + width) + kTileRows * kKeyBlock;
  auto* softmax = static_cast<Softmax*>(scratch(queries * sizeof(Softmax) + floats * sizeof(float) +
                                                kBlockPanels * panel_size<W>(dim) * sizeof(W)));
  float* q = reinterpret_cast<float*>(softmax + queries);
  float* sums = q + queries * round_up(dim, kPanel);
  float* scores = sums + queries * width;
  W* spare = reinterpret_cast<W*>(q + floats);
  const auto head_of = [&](Int i) { return head * group + i % group; };
  const auto place = [&](Int i) { return (first + i / group) * a.heads + head_of(i); };

  std::fill_n(sums, queries * width, 0.0f);
  for_row_tiles(queries, [&](Int top, Int height) {  // Each tile's queries lie as [dim][height].
    for (Int r = 0; r < height; ++r) {
      const float* from = a.q + place(top + r) * dim;
      for (Int d = 0; d < dim; ++d) q[top * dim + d * height + r] = from[d] * float(a.scale);
      softmax[top + r] = a.sinks ? Softmax{Vec{1}, a.sinks[head_of(top + r)]}
                                 : Softmax{Vec{}, -kInfinity};
    }
  });

  KeyBlock<W> block;
  const int32_t* pages = a.page_table + a.slots[row] * a.table_stride;
  // Pages that the window has left belong to others by now. They are read, but their scores masked.
  const Int oldest = std::max<Int>(0, position + 1 - a.window) / kKeyBlock * kKeyBlock;
  for (Int start = oldest; start < position + count; start += kKeyBlock) {
    block.locate(a, pages, head, start, std::min(kKeyBlock, position + count - start), spare);
    for_row_tiles(queries, [&](Int top, auto height) {
      constexpr int R = decltype(height)::value, P = tile_panels(R);
      Span seen[R];
      for (int r = 0; r < R; ++r) {
        const Int end = position + (top + r) / group + 1 - start;
        const Int from = std::max(end - a.window, a.first_key - start);
        seen[r] = {std::clamp<Int>(from, 0, kKeyBlock), std::clamp<Int>(end, 0, kKeyBlock)};
      }
      for (Int p = seen[0].from / (P * kPanel) * P; p * kPanel < seen[R - 1].to; p += P) {
        Tile<R, P> tile;
        tile.clear();
        if (top == 0) {  // The first tile brings the block in from memory.
          const W *keys[P], *values[P];
          for (int i = 0; i < P; ++i) {
            keys[i] = block.panels[(p + P + i) % kBlockPanels];
            values[i] = block.panels[p + i] + kPanel * dim;
          }
          tile.multiply(q, 1, R, block.panels + p, dim, [&](Int at) {
            UNROLL for (int i = 0; i < P; ++i) prefetch(keys[i] + at), prefetch(values[i] + at);
          });
        } else {
          tile.multiply(q + top * dim, 1, R, block.panels + p, dim, [&](Int) {});
        }
        tile.store_to(scores + p * kPanel, kKeyBlock);
      }
      float* out = sums + top * width;
      for (int r = 0; r < R; ++r)
        softmax[top + r].add_block(scores + r * kKeyBlock, seen[r], out + r * width, width);
      // No query touches a value that it does not see: a zero weight would not hide a NaN.
      const Span all{seen[R - 1].from, std::max(seen[R - 1].from, seen[0].to)};
      const auto alone = [&](int r, Int from, Int to) {
        if (from >= to) return;
        const float* weights = scores + r * kKeyBlock;
        add_values<1, tile_panels(1)>(weights, block.values, from, to, out + r * width, width);
      };
      for (int r = 0; r < R; ++r) alone(r, seen[r].from, std::min(all.from, seen[r].to));
      add_values<R, P>(scores, block.values, all.from, all.to, out, width);
      for (int r = 0; r < R; ++r) alone(r, all.to, seen[r].to);
    });
  }

  for (Int i = 0; i < queries; ++i) {
    const float share = float(a.gain) / sum_lanes(softmax[i].total);
    float* to = a.out + place(i) * a.cache.value_dim;
    for (Int d = 0; d < a.cache.value_dim; ++d) to[d] = sums[i * width + d] * share;
  }
}

inline void attend(Pool& pool, const Attend& a) {
  struct Task { Int row, head, first, count; };
  std::vector<Task> tasks;
  const Int per_task = std::max<Int>(1, kTaskQueries * a.cache.heads / a.heads);
  for (Int head = 0; head < a.cache.heads; ++head) {
    for (Int row = 0; row < a.rows; ++row) {
      for (Int first = a.offsets[row], end = a.offsets[row + 1]; first < end; first += per_task)
        tasks.push_back({row, head, first, std::min(per_task, end - first)});
    }
  }
  with_type(a.cache.type, [&](auto w) {
    pool.parallel(tasks.size(), [&](Int i) {
      const Task& task = tasks[i];
      attend_tokens<decltype(w)>(a, task.row, task.head, task.first, task.count);
    });
  });
  const Int per_token = a.heads * a.cache.value_dim;
  std::fill(a.out + a.offsets[a.rows] * per_token, a.out + a.tokens * per_token, 0.0f);
}
