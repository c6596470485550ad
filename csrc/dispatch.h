#pragma once

#include <string>
#include <utility>
#include <vector>

#include "kernels.h"

namespace outrider {

// The kernel sets that this processor and operating system can run, fastest first.
std::vector<std::pair<std::string, const KernelSet*>> supported_sets();

}  // namespace outrider
