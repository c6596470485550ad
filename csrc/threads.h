// Work is divided by outputs, never within a sum, so the number of threads cannot change a result.
#pragma once

#ifdef _OPENMP
#include <omp.h>
#endif

#include "vector.h"

namespace outrider {
namespace {

#ifdef _OPENMP
inline Int thread_index() { return omp_get_thread_num(); }
#else
inline Int thread_index() { return 0; }
#endif

// Each thread takes items from a contiguous share of its own, which keeps its prefetches useful, and then helps the
// others, which absorbs slow cores and noisy neighbours.
class WorkShares {
  public:
    WorkShares(Int num_items, Int num_threads) : size_(min(num_threads, kMaxShares)) {
        for (Int i = 0; i < size_; ++i) shares_[i] = {num_items * i / size_, num_items * (i + 1) / size_};
    }

    template <class Body>
    void run(Body body) {
        for (Int i = 0; i < size_; ++i) {
            Share& share = shares_[(thread_index() + i) % size_];
            while (__atomic_load_n(&share.next, __ATOMIC_RELAXED) < share.end) {
                const Int item = __atomic_fetch_add(&share.next, 1, __ATOMIC_RELAXED);
                if (item < share.end) body(item);
            }
        }
    }

  private:
    static constexpr Int kMaxShares = 128;
    struct alignas(64) Share {
        Int next, end;
    };
    Int size_;
    Share shares_[kMaxShares];
};

}  // namespace
}  // namespace outrider
