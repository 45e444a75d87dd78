// The bookkeeping of a step's rows, so that a recorded step needs nothing from Python.

struct History {
  int32_t* tokens;  // [slot, position]
  Int stride;
  int32_t* computed;  // [slot]
};

struct Advance {
  History history;
  const int32_t* cached;  // [slot]
  const int32_t* page_table;
  Int table_stride, page_size, group_stride, groups;
  const int32_t* slots;
  const int32_t* offsets;
  int32_t* token_ids;  // [tokens], as are the next two
  int32_t* positions;
  int32_t* token_slots;
  int32_t* cache_slots;  // [groups, tokens]
  Int rows, tokens, lead, moves;
};

inline void advance(Pool&, const Advance& a) {
  for (Int row = 0; row < a.rows; ++row) {
    const Int slot = a.slots[row];
    Int position = a.history.computed[slot] + a.lead;
    for (Int t = a.offsets[row]; t < a.offsets[row + 1]; ++t, ++position) {
      const bool writes = position >= a.cached[slot];
      const int32_t* page = a.page_table + slot * a.table_stride + position / a.page_size;
      a.token_ids[t] = a.history.tokens[slot * a.history.stride + position];
      a.positions[t] = position;
      a.token_slots[t] = slot;
      for (Int g = 0; g < a.groups; ++g, page += a.group_stride)
        a.cache_slots[g * a.tokens + t] = writes ? *page * a.page_size + position % a.page_size : 0;
    }
    if (a.moves) a.history.computed[slot] = position;
  }
  for (Int t = a.offsets[a.rows]; t < a.tokens; ++t) {
    a.token_ids[t] = a.positions[t] = a.token_slots[t] = 0;
    for (Int g = 0; g < a.groups; ++g) a.cache_slots[g * a.tokens + t] = 0;
  }
}

struct Gather {
  const float* x;
  Int stride;
  const int32_t* indices;  // A negative one gives zeros.
  float* out;
  Int rows, width;
};

inline void gather(Pool& pool, const Gather& a) {
  for_rows(pool, a.rows, ceil_div(a.width, 4), [&](Int row) {
    float* out = a.out + row * a.width;
    if (a.indices[row] < 0) std::fill_n(out, a.width, 0.0f);
    else std::copy_n(a.x + a.indices[row] * a.stride, a.width, out);
  });
}

struct CopyRows {
  const float* x;
  Int stride;
  float* out;
  Int out_stride, rows, width;
};

inline void copy_rows(Pool& pool, const CopyRows& a) {
  for_rows(pool, a.rows, ceil_div(a.width, 4), [&](Int row) {
    std::copy_n(a.x + row * a.stride, a.width, a.out + row * a.out_stride);
  });
}

struct Spread {
  const float* x;
  Int stride, inputs;
  const int32_t* columns;
  float* out;
  Int rows, width;
};

inline void spread(Pool& pool, const Spread& a) {
  pool.parallel(a.rows, [&](Int row) {
    // A column past the last reads -inf from the copy's end, since a branch would be unpredictable.
    float* x = static_cast<float*>(scratch((a.inputs + 1) * sizeof(float)));
    *std::copy_n(a.x + row * a.stride, a.inputs, x) = -kInfinity;
    float* out = a.out + row * a.width;
    const int32_t last = a.inputs;
    for (Int i = 0; i < a.width; ++i) out[i] = x[std::min(a.columns[i], last)];
  });
}
