// The threads that run a kernel. They are OpenMP's, so that torch and the kernels share one pool.
//
// Opening a parallel region and passing OpenMP's barriers each cost a system call, and a small model's pass has
// hundreds. So a tape opens one region, in which the calling thread hands out each kernel and the others spin between
// kernels.
#pragma once

#include "kernels.h"

namespace outrider {

struct Team;

// One thread's place among those that run a task.
struct Worker {
    Int index, count;
    Team* team;
};

using Task = void (*)(const void* closure, const Worker& worker);

// Runs a task on at most this many threads, and returns when all are done.
void run_in_parallel(Int num_threads, Task task, const void* closure);

// Waits until all of a task's workers have come this far.
void wait_for_all(const Worker& worker);

// Calls `lead` on this thread, while a team stands by for its calls of `run_in_parallel`. 0 takes OpenMP's default
// size.
void with_team(Int num_threads, void (*lead)(const void* closure), const void* closure);

// The parallel regions that this thread has opened.
Int num_regions();

}  // namespace outrider
