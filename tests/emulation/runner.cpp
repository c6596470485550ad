// Runs one kernel set on calls that arrive on standard input. See __init__.py for the other end.
//
// A call is the kernel's name in 16 bytes, the number of words, and a (value, size) pair for each word. A size of
// zero or more makes the word a pointer, and that many bytes follow the pair. The reply is every buffer's new content.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "kernels.h"

namespace outrider {

extern const KernelSet OUTRIDER_SET;

namespace {

void require(bool holds, const char* fault) {
    if (holds) return;
    std::fprintf(stderr, "%s\n", fault);
    std::exit(1);
}

// No larger than asked, so that AddressSanitizer sees the first byte too many.
void* allocate(std::size_t bytes) {
    void* data;
    require(posix_memalign(&data, 64, bytes) == 0, "out of memory");
    return data;
}

void receive(void* to, std::size_t bytes) { require(std::fread(to, 1, bytes, stdin) == bytes, "incomplete call"); }

const Kernel& find(const char* name) {
    const Kernel *kernel = OUTRIDER_SET.kernels, *end = kernel + OUTRIDER_SET.size;
    while (kernel != end && std::strncmp(kernel->name, name, 16)) ++kernel;
    require(kernel != end, "no such kernel");
    return *kernel;
}

void serve(const Kernel& kernel) {
    std::size_t num_words;
    receive(&num_words, sizeof num_words);
    require(num_words == kernel.num_words, "wrong number of arguments for this kernel");
    std::vector<Int> words(num_words), sizes(num_words);
    for (std::size_t i = 0; i < num_words; ++i) {
        receive(&words[i], sizeof(Int));
        receive(&sizes[i], sizeof(Int));
        if (sizes[i] < 0) continue;
        void* buffer = allocate(sizes[i]);
        receive(buffer, sizes[i]);
        words[i] = reinterpret_cast<Int>(buffer);
    }
    kernel.run(words.data());
    for (std::size_t i = 0; i < num_words; ++i) {
        if (sizes[i] < 0) continue;
        void* buffer = reinterpret_cast<void*>(words[i]);
        std::fwrite(buffer, 1, sizes[i], stdout);
        std::free(buffer);
    }
    std::fflush(stdout);
}

}  // namespace

}  // namespace outrider

int main() {
    for (char name[16]; std::fread(name, sizeof name, 1, stdin);) outrider::serve(outrider::find(name));
}
