// Included first when llama.cpp is built. GCC 12 takes this intrinsic to read 8 bytes of its 64 and
// drops the stores to the rest, so llama.cpp's Q8_0 would crash on a CPU with AMX.
#if defined(__AMX_TILE__) && !defined(__clang__)
#include <immintrin.h>
#define _tile_loadconfig(config) asm volatile("ldtilecfg %0" : : "m"(*(const char(*)[64])(config)))
#endif
