// Stresses the pool or the exchange, for ThreadSanitizer. Tasks and ranks share plain memory,
// so that every ordering which is missing shows as a race.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <string>

#include "exchange.h"

using namespace outrider;

namespace {

void check(bool met, const char* claim) {
  if (met) return;
  std::fprintf(stderr, "untrue: %s\n", claim);
  std::_Exit(1);
}

void pause_us(Int us) { std::this_thread::sleep_for(std::chrono::microseconds(us)); }

// Each job reads what other tasks wrote in the one before.
void hand_off(Pool& pool, std::mt19937& random, Int jobs) {
  std::vector<Int> before(64), after(64);
  for (Int job = 0; job < jobs; ++job) {
    const Int tasks = random() % 65, bytes = 1 + random() % (64 << job % 8);
    const Int slow_task = random() % 256;
    pool.parallel(tasks, [&](Int task) {
      if (task == slow_task) pause_us(150);  // The others run out of tasks, and of patience.
      char* area = static_cast<char*>(scratch(bytes));
      std::memset(area, task, bytes);
      after[task] += before[63 - task] - job + 1 + area[bytes - 1] - task;
    });
    for (Int task = 0; task < 64; ++task) {
      check(after[task] == (task < tasks), "each task runs once");
      after[task] = 0;
      before[task] = job + 1;
    }
    if (random() % 8 == 0) pause_us(random() % 250);  // Around when helpers fall asleep.
  }
}

// No task ends until every thread has one, so this hangs if a helper is not woken.
void need_everyone(Pool& pool, Int threads) {
  std::atomic<Int> arrived{0};
  pool.parallel(threads, [&](Int) {
    arrived.fetch_add(1, std::memory_order_relaxed);
    while (arrived.load(std::memory_order_relaxed) < threads) pause_us(10);
  });
}

// Pools of each size end unused, while their helpers spin, and while they sleep.
void stress_pool() {
  std::mt19937 random(0);
  for (Int round = 0; round < 120; ++round) {
    const Int threads = 1 + round % 5;
    Pool pool(threads);
    if (round % 4 == 0) continue;
    std::thread([&] { hand_off(pool, random, 20); }).join();  // Callers may take turns.
    pause_us(random() % 400);
    need_everyone(pool, threads);
    hand_off(pool, random, 20);
    if (round % 3 == 0) pause_us(400);
  }
}

// Threads stand in for the ranks' processes. Boxes are small, so calls take several rounds.
void be_rank(char* region, Int region_bytes, Int rank, Int ranks) {
  Pool pool(1);
  std::mt19937 shared(ranks), own(rank);
  for (Int call = 0; call < 120; ++call) {
    const Int floats = shared() % 200, broadcasts = call % 2, sums = call / 2 % 2;
    const auto value = [&](Int from, Int to, Int i) { return float(call + 7 * from + 3 * to + i); };
    const std::vector<Int> sizes(ranks, 4 * floats);
    std::vector<float> x(ranks * floats), out(x.size()), expected(x.size());
    for (Int other = 0; other < ranks; ++other) {
      for (Int i = 0; i < floats; ++i) {
        x[other * floats + i] = value(rank, other, i);
        expected[(sums ? 0 : other * floats) + i] += value(other, broadcasts ? 0 : rank, i);
      }
    }
    if (own() % 8 == 0) pause_us(own() % 200);
    exchange(pool, {region, region_bytes, rank, ranks, call % 3 * 20, (const char*)x.data(),
                    (char*)out.data(), sizes.data(), sizes.data(), broadcasts, sums});
    check(out == expected, "each rank gets its pieces");
  }
}

void stress_exchange() {
  for (Int ranks = 2; ranks <= 4; ++ranks) {
    alignas(64) char region[4096] = {};
    std::vector<std::thread> threads;
    for (Int rank = 0; rank < ranks; ++rank) {
      threads.emplace_back(be_rank, region, sizeof region, rank, ranks);
    }
    for (auto& thread : threads) thread.join();
  }
}

}  // namespace

int main(int, char** words) {
  const std::string part = words[1];
  if (part == "pool") stress_pool();
  if (part == "exchange") stress_exchange();
  std::puts(part.c_str());
}
