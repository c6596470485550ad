#include <cstdlib>
#include <new>

#include "kernels.h"

namespace outrider {

void* scratch(int slot, std::size_t bytes) {
    struct Buffer {
        void* data = nullptr;
        std::size_t size = 0;
        ~Buffer() { std::free(data); }
    };
    thread_local Buffer buffers[2];
    Buffer& buffer = buffers[slot];
    if (bytes > buffer.size) {
        std::free(buffer.data);
        const std::size_t size = round_up(bytes + bytes / 2, 4096);
        buffer.data = std::aligned_alloc(4096, size);
        buffer.size = buffer.data ? size : 0;
        if (!buffer.data) throw std::bad_alloc();
    }
    return buffer.data;
}

}  // namespace outrider
