// Work is divided by outputs, never within a sum, so the number of threads cannot change a result.
#pragma once

#include "team.h"
#include "vector.h"

namespace outrider {
namespace {

// Calls `body` with a `Worker` on each of up to `num_threads` threads.
template <class Body>
void parallel(Int num_threads, const Body& body) {
    const Task task = [](const void* closure, const Worker& worker) { (*static_cast<const Body*>(closure))(worker); };
    num_threads > 1 ? run_in_parallel(num_threads, task, &body) : task(&body, {0, 1, nullptr});
}

// Calls `body` with each item of this worker's even share of 0..count.
template <class Body>
OUTRIDER_INLINE void for_share(const Worker& worker, Int count, Body body) {
    const Int end = count * (worker.index + 1) / worker.count;
    for (Int item = count * worker.index / worker.count; item < end; ++item) body(item);
}

template <class Body>
void parallel_for(Int num_threads, Int count, const Body& body) {
    parallel(min(num_threads, count), [&](const Worker& worker) { for_share(worker, count, body); });
}

// Each thread takes items from a contiguous share of its own, which keeps its prefetches useful, and then helps the
// others, which absorbs slow cores and noisy neighbours.
class WorkShares {
  public:
    WorkShares(Int num_items, Int num_threads) : num_items_(num_items), size_(min(num_threads, kMaxShares)) {
        for (Int i = 0; i < size_; ++i) shares_[i] = {num_items * i / size_, num_items * (i + 1) / size_};
    }

    Int first_of(const Worker& worker) const { return num_items_ * (worker.index % size_) / size_; }

    template <class Body>
    void run(const Worker& worker, Body body) {
        for (Int i = 0; i < size_; ++i) {
            Share& share = shares_[(worker.index + i) % size_];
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
    Int num_items_, size_;
    Share shares_[kMaxShares];
};

}  // namespace
}  // namespace outrider
