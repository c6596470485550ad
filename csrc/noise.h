// The sampling noise. The target and the drafters hash the same bits, so a drafter can foresee a lucky draw.
#pragma once

#include <cmath>
#include <cstdint>

namespace outrider {
namespace {

// The noise of one position of one choice of one request.
struct Noise {
    std::uint32_t low, high;

    Noise(std::uint64_t key, std::uint64_t position) {
        std::uint64_t z = key + (position + 1) * 0x9E3779B97F4A7C15ull;  // SplitMix64
        z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ull;
        z = (z ^ (z >> 27)) * 0x94D049BB133111EBull;
        z ^= z >> 31;
        low = static_cast<std::uint32_t>(z);
        high = static_cast<std::uint32_t>(z >> 32);
    }

    // `Bits` is one token id or a vector of them.
    template <class Bits>
    Bits bits(Bits token) const {
        return mix(mix(token ^ low) + high);
    }

    // An Exp(1) draw. The token with the least draw / probability wins, which is the Gumbel-max trick.
    double exponential(std::uint32_t token) const { return -std::log1p(-(bits(token) + 0.5) * 0x1p-32); }

  private:
    template <class Bits>
    static Bits mix(Bits x) {  // MurmurHash3's finaliser
        x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
        x = (x ^ (x >> 13)) * 0xC2B2AE35u;
        return x ^ (x >> 16);
    }
};

}  // namespace
}  // namespace outrider
