// Proposing and accepting drafts, and the target's recent states that drafters start from.

struct Accept {
  History history;
  int32_t* drafts;  // [slot]
  const int32_t* slots;
  const int32_t* offsets;
  const int32_t* token_ids;
  int32_t* positions;  // [rows], as are the next two
  int32_t* counts;
  int32_t* drafted;
  Int rows;
};

inline void accept(Pool&, const Accept& a) {
  for (Int row = 0; row < a.rows; ++row) {
    const Int slot = a.slots[row], samples = a.offsets[row + 1] - a.offsets[row];
    a.positions[row] = a.counts[row] = a.drafted[row] = 0;
    if (samples == 0) continue;
    const Int first = a.history.computed[slot] + 1 - samples;
    const Int drafted = std::min<Int>(a.drafts[slot], samples - 1);
    const int32_t* sampled = a.token_ids + a.offsets[row];
    int32_t* tokens = a.history.tokens + slot * a.history.stride + first;
    const Int right = std::mismatch(tokens, tokens + drafted, sampled).first - tokens;
    tokens[right] = sampled[right];
    a.history.computed[slot] = first + right;
    a.drafts[slot] = 0;
    a.positions[row] = first, a.counts[row] = right + 1, a.drafted[row] = drafted;
  }
}

struct Propose {
  History history;
  int32_t* drafts;
  const int32_t* slots;
  const int32_t* token_ids;
  Int lead, rows;
};

inline void propose(Pool&, const Propose& a) {
  for (Int row = 0; row < a.rows; ++row) {
    const Int slot = a.slots[row];
    a.history.tokens[slot * a.history.stride + a.history.computed[slot] + a.lead] = a.token_ids[row];
    a.drafts[slot] = a.lead;
  }
}

struct ProposeRepeats {
  History history;
  int32_t* drafts;
  const int32_t* slots;
  Int count, kept, shortest, longest, rows;
};

inline void propose_repeats(Pool&, const ProposeRepeats& a) {
  for (Int row = 0; row < a.rows; ++row) {
    const Int slot = a.slots[row], last = a.history.computed[slot] + a.kept;
    int32_t* tokens = a.history.tokens + slot * a.history.stride;
    Int best = 0, best_end = 0;
    for (Int end = last - 1; end >= 0 && best < a.longest; --end) {
      Int length = 0;
      while (length < std::min(a.longest, end + 1) && tokens[end - length] == tokens[last - length])
        ++length;
      if (length > best) best = length, best_end = end;
    }
    if (best < a.shortest) continue;
    a.drafts[slot] = a.kept + a.count;
    for (Int lead = 1; lead <= a.count; ++lead) tokens[last + lead] = tokens[best_end + lead];
  }
}

struct Recent {
  float* states;  // [slot, size, width]
  Int size, width;
  const int32_t* token_slots;
  const int32_t* positions;
  Int tokens;

  // Whether the batch has this token's row at so many tokens from it.
  bool continues(Int token, Int distance) const {
    const Int other = token + distance;
    return token_slots[token] && other >= 0 && other < tokens &&
           token_slots[other] == token_slots[token];
  }

  float* at(Int token, Int lag) const {
    return states + (token_slots[token] * size + std::max<Int>(0, positions[token] - lag) % size) * width;
  }
};

struct Remember {
  Recent recent;
  const float* x;
  Int stride;
};

inline void remember(Pool&, const Remember& a) {
  for (Int t = 0; t < a.recent.tokens; ++t) {
    if (a.recent.token_slots[t] && !a.recent.continues(t, a.recent.size))
      std::copy_n(a.x + t * a.stride, a.recent.width, a.recent.at(t, 0));
  }
}

struct Recall {
  Recent recent;
  const float* x;  // Or null.
  Int stride, lag;
  float* out;
};

inline void recall(Pool& pool, const Recall& a) {
  for_rows(pool, a.recent.tokens, ceil_div(a.recent.width, 4), [&](Int t) {
    const bool current = a.x && a.recent.continues(t, -a.lag);
    const float* state = current ? a.x + (t - a.lag) * a.stride : a.recent.at(t, a.lag);
    std::copy_n(state, a.recent.width, a.out + t * a.recent.width);
  });
}
