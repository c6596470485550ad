#include "team.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <exception>

// These are what GCC makes of a parallel region, and LLVM's runtime has them too. Calling them directly needs neither
// omp.h, which Xcode lacks, nor a compiler's own runtime, which for Clang on Linux would be a second one beside torch's.
extern "C" {
void GOMP_parallel(void (*body)(void*), void* closure, unsigned num_threads, unsigned flags);
int omp_get_num_threads();
int omp_get_thread_num();
}

namespace outrider {

struct Team {
    struct alignas(64) Counter {
        std::atomic<Int> value{0};
    };

    // Written before `started` rises, and not again until every thread has finished. A null task ends the region.
    alignas(64) Task task = nullptr;
    const void* closure = nullptr;
    Int count = 0, size = 1;
    std::atomic<Int> started{0};
    Counter finished, arrived, released;
};

namespace {

// A thread that has waited this long may be keeping the one that it waits for off a core.
constexpr int kSpinsBeforeYield = 2000;

thread_local Team* standing_by = nullptr;
thread_local Int regions = 0;

template <class Condition>
void spin_until(Condition holds) {
    for (int spins = 0; !holds();) {
        if (spins == kSpinsBeforeYield) {
            sched_yield();
            continue;
        }
        ++spins;
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        asm volatile("yield");
#endif
    }
}

void post(Team& team, Task task, const void* closure, Int count) {
    team.task = task, team.closure = closure, team.count = count;
    team.started.fetch_add(1, std::memory_order_release);
}

// An exception would leave the other workers waiting, so it ends the process, as it does in any parallel region.
void work(Team& team, Int index) noexcept {
    if (index < team.count) team.task(team.closure, {index, team.count, &team});
}

void follow(Team& team, Int index) {
    for (Int done = 0;; ++done) {
        spin_until([&] { return team.started.load(std::memory_order_acquire) > done; });
        if (!team.task) return;
        work(team, index);
        team.finished.value.fetch_add(1, std::memory_order_release);
    }
}

}  // namespace

void run_in_parallel(Int num_threads, Task task, const void* closure) {
    if (!standing_by) {
        const auto run = [&] { run_in_parallel(num_threads, task, closure); };
        return with_team(
            num_threads, [](const void* call) { (*static_cast<decltype(&run)>(call))(); }, &run);
    }
    Team& team = *standing_by;
    post(team, task, closure, std::min(num_threads, team.size));
    work(team, 0);
    const Int expected = team.started.load(std::memory_order_relaxed) * (team.size - 1);
    spin_until([&] { return team.finished.value.load(std::memory_order_acquire) == expected; });
}

void wait_for_all(const Worker& worker) {
    if (worker.count == 1) return;
    Team& team = *worker.team;
    const Int round = team.released.value.load(std::memory_order_relaxed);
    if (team.arrived.value.fetch_add(1, std::memory_order_acq_rel) + 1 < worker.count)
        return spin_until([&] { return team.released.value.load(std::memory_order_acquire) != round; });
    team.arrived.value.store(0, std::memory_order_relaxed);
    team.released.value.store(round + 1, std::memory_order_release);
}

void with_team(Int num_threads, void (*lead)(const void*), const void* closure) {
    Team team;
    std::exception_ptr failure;
    auto join = [&] {
        if (const Int index = omp_get_thread_num()) return follow(team, index);
        team.size = omp_get_num_threads();
        standing_by = &team;
        try {
            lead(closure);
        } catch (...) {
            failure = std::current_exception();
        }
        standing_by = nullptr;
        post(team, nullptr, nullptr, 0);
    };
    ++regions;
    GOMP_parallel([](void* call) { (*static_cast<decltype(&join)>(call))(); }, &join, num_threads, 0);
    if (failure) std::rethrow_exception(failure);
}

Int num_regions() { return regions; }

}  // namespace outrider
