// The bookkeeping of a step's rows, so that a recorded step needs nothing from Python.

struct History {
  int32_t* tokens;  // [slot, position]
  Int stride;
  int32_t* computed;  // [slot]
};

struct Advance {
  History history;
  const int32_t* page_table;
  Int table_stride, page_size, group_stride, groups;
  const int32_t* slots;
  const int32_t* offsets;
  int32_t* token_ids;  // [tokens], as are the next two
  int32_t* positions;
  int32_t* token_slots;
  int32_t* cache_slots;  // [groups, tokens]
  Int rows, tokens;
};

inline void advance(Pool&, const Advance& a) {
  for (Int row = 0; row < a.rows; ++row) {
    const Int slot = a.slots[row];
    for (Int t = a.offsets[row]; t < a.offsets[row + 1]; ++t) {
      const Int position = a.history.computed[slot]++;
      const int32_t* page = a.page_table + slot * a.table_stride + position / a.page_size;
      a.token_ids[t] = a.history.tokens[slot * a.history.stride + position];
      a.positions[t] = position;
      a.token_slots[t] = slot;
      for (Int g = 0; g < a.groups; ++g, page += a.group_stride)
        a.cache_slots[g * a.tokens + t] = *page * a.page_size + position % a.page_size;
    }
  }
  for (Int t = a.offsets[a.rows]; t < a.tokens; ++t) {
    a.token_ids[t] = a.positions[t] = a.token_slots[t] = 0;
    for (Int g = 0; g < a.groups; ++g) a.cache_slots[g * a.tokens + t] = 0;
  }
}

struct Gather {
  const float* x;
  Int stride;
  const int32_t* indices;
  float* out;
  Int rows, width;
};

inline void gather(Pool& pool, const Gather& a) {
  for_rows(pool, a.rows, ceil_div(a.width, 4), [&](Int row) {
    std::copy_n(a.x + a.indices[row] * a.stride, a.width, a.out + row * a.width);
  });
}

struct Append {
  History history;
  const int32_t* slots;
  const int32_t* token_ids;
  int32_t* positions;
  Int rows;
};

inline void append(Pool&, const Append& a) {
  for (Int row = 0; row < a.rows; ++row) {
    const Int slot = a.slots[row];
    a.positions[row] = a.history.computed[slot];
    a.history.tokens[slot * a.history.stride + a.positions[row]] = a.token_ids[row];
  }
}
