// Stands in for csrc/scratch.cpp. This memory has no slack to hide an overrun, and is full of NaNs each time.
#include <cstdlib>
#include <cstring>

#include "../../csrc/kernels.h"

namespace outrider {

void* scratch(int slot, std::size_t bytes) {
    thread_local void* buffers[2];
    std::free(buffers[slot]);
    if (posix_memalign(&buffers[slot], 64, bytes)) std::abort();
    return std::memset(buffers[slot], 0xFF, bytes);
}

}  // namespace outrider
