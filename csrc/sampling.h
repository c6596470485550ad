// Choosing a token from a row of logits, and listing the likeliest ones. Ties go to the lower id.
#pragma once

#include "noise.h"
#include "threads.h"

namespace outrider {
namespace {

// The `count` largest logits, in order. Places that no logit above minus infinity fills get the id -1.
inline void largest(const float* logits, Int size, Int count, std::int32_t* tokens, float* values) {
    for (Int i = 0; i < count; ++i) tokens[i] = -1, values[i] = -kInfinity;
    for (Int first = 0; first < size; first += kLanes) {
        if (!any(load_some(logits + first, size - first, -kInfinity) > values[count - 1])) continue;
        for (Int token = first; token < min(first + kLanes, size); ++token) {
            if (!(logits[token] > values[count - 1])) continue;
            Int place = count - 1;
            for (; place > 0 && logits[token] > values[place - 1]; --place)
                tokens[place] = tokens[place - 1], values[place] = values[place - 1];
            tokens[place] = token, values[place] = logits[token];
        }
    }
}

// The greatest floor for which the weights at or above it still amount to `needed`, by bisection on its bits.
template <class Amount>
float highest_floor(const float* weights, Int size, float floor, float needed, Amount amount) {
    std::uint32_t low = read<std::uint32_t>(&floor), high = 0x3F800000;  // the top weight is 1
    while (low < high) {
        const std::uint32_t middle = high - (high - low) / 2;
        const F candidate = splat(read<float>(&middle));
        F total = {};
        for (Int i = 0; i < size; i += kLanes) {
            const F w = load(weights + i);
            total += w >= candidate ? amount(w) : F{};
        }
        if (sum_lanes(total) >= needed) low = middle;
        else high = middle - 1;
    }
    return read<float>(&low);
}

// min-p, top-k and top-p, in that order, as one least weight.
inline float least_weight(const SampleArgs& args, const float* weights, Int size) {
    float floor = max<float>(args.min_p, 1e-30f);
    if (args.top_k > 0 && args.top_k < args.vocab_size)
        floor = highest_floor(weights, size, floor, args.top_k, [](F) { return splat(1.f); });
    if (args.top_p < 1) {
        F total = {};
        for (Int i = 0; i < size; i += kLanes) total += load(weights + i) >= floor ? load(weights + i) : F{};
        floor = highest_floor(weights, size, floor, sum_lanes(total) * args.top_p, [](F w) { return w; });
    }
    return floor;
}

void sample(const SampleArgs& args) {
    std::int32_t top;
    float top_logit;
    largest(args.logits, args.vocab_size, 1, &top, &top_logit);
    *args.token = top_logit < kInfinity ? top : -1;
    if (args.temperature == 0 || *args.token < 0) return;

    const Int size = round_up(args.vocab_size, kLanes);
    float* weights = static_cast<float*>(scratch(1, size * sizeof(float)));
    const float inverse = min(1 / args.temperature, 1e30);
    for (Int i = 0; i < size; i += kLanes)
        store(weights + i, exp((load_some(args.logits + i, args.vocab_size - i, -kInfinity) - top_logit) * inverse));
    const float floor = least_weight(args, weights, size);

    const Noise noise(args.key, args.position);
    double best = noise.exponential(top);
    for (Int first = 0; first < size; first += kLanes) {
        // A draw exceeds the uniform number behind it, which rules out nearly every token without a logarithm.
        const F w = load(weights + first);
        const F uniform = to_float((I)(noise.bits((U)(lane_numbers() + std::int32_t(first))) >> 8)) * 0x1p-24f;
        const I possible = (w >= floor) & (uniform <= w * float(best * 1.001));
        if (!any(possible)) continue;
        for (int lane = 0; lane < kLanes; ++lane) {
            if (!possible[lane]) continue;
            const double time = noise.exponential(first + lane) / w[lane];
            if (time < best) best = time, *args.token = first + lane;
        }
    }
}

void top_tokens(const TopTokensArgs& args) {
#pragma omp parallel for schedule(static) num_threads(args.num_threads) if (args.num_rows > 1)
    for (Int row = 0; row < args.num_rows; ++row) {
        const float* logits = args.logits + row * args.vocab_size;
        float* logprobs = args.logprobs + row * args.count;
        largest(logits, args.vocab_size, args.count, args.tokens + row * args.count, logprobs);
        const float top = logprobs[0];
        F total = {};
        for (Int i = 0; i < args.vocab_size; i += kLanes)
            total += exp(load_some(logits + i, args.vocab_size - i, -kInfinity) - top);
        args.normalizers[row] = top + __builtin_logf(sum_lanes(total));
        for (Int i = 0; i < args.count; ++i) logprobs[i] -= args.normalizers[row];
    }
}

}  // namespace
}  // namespace outrider
