// Runs kernel calls sent over a pipe, so that Python can test kernels built for another CPU.
//
// It prints the instruction sets that it can run, then answers each call. A call is its name in 32
// bytes and a count of words. Each word has its value and a size: if that is not negative, the word
// is a pointer and its bytes follow. The reply is all those bytes again, after the kernel ran.
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <vector>

extern "C" {
const char* outrider_instruction_set(int64_t);
const void* outrider_kernel(const char*, const char*, int64_t);
void* outrider_open_pool(int64_t);
void outrider_run(void*, const char*, int64_t);
}

void receive(void* to, size_t bytes) {
  if (bytes && std::fread(to, bytes, 1, stdin) != 1) std::_Exit(0);
}

int main(int, char** arguments) {
  for (int i = 0; outrider_instruction_set(i); ++i) std::printf("%s ", outrider_instruction_set(i));
  std::puts("");
  void* pool = outrider_open_pool(2);
  for (;;) {
    std::fflush(stdout);
    char name[32];
    int64_t count;
    receive(name, sizeof name);
    receive(&count, sizeof count);
    std::vector<int64_t> program{int64_t(outrider_kernel(arguments[1], name, count))};
    std::vector<std::vector<char>> buffers;
    for (int64_t word[2]; count--; program.push_back(word[0])) {
      receive(word, sizeof word);
      if (word[1] < 0) continue;
      word[0] = int64_t(buffers.emplace_back(word[1]).data());
      receive(buffers.back().data(), word[1]);
    }
    outrider_run(pool, reinterpret_cast<const char*>(program.data()), 8 * program.size());
    for (const auto& buffer : buffers) {
      if (!buffer.empty()) std::fwrite(buffer.data(), 1, buffer.size(), stdout);
    }
  }
}
