// Collectives among the ranks of one host, through memory that they all map.
#pragma once

#include "pool.h"

namespace outrider {

// Every rank of a group makes the same calls in the same order. Sizes are in bytes.
struct Exchange {
  char* region;  // Zeroed before the first call.
  Int region_bytes, rank, ranks;
  Int spin_us;  // How long to wait for the others before sleeping.
  const char* x;
  char* out;
  const Int* sent;      // [ranks]: the pieces of x, end to end.
  const Int* received;  // [ranks]: the pieces of out, end to end.
  Int broadcasts;       // Every rank is sent the first piece of x instead.
  Int sums;             // The pieces received are floats, and out is their sum in rank order.
};

void exchange(Pool&, const Exchange& a);

}  // namespace outrider
