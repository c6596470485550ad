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

// Turns a float's bits into an integer that sorts as the float does, and back.
inline std::int32_t ordered(std::int32_t bits) { return bits < 0 ? bits ^ 0x7FFFFFFF : bits; }

// The greatest floor in least..most for which the values at or above it still amount to `needed`, by bisection.
template <class Amount>
float highest_floor(const float* values, Int size, float least, float most, float needed, Amount amount) {
    const auto value_at = [](Int place) {
        const std::int32_t bits = ordered(place);
        return read<float>(&bits);
    };
    Int low = ordered(read<std::int32_t>(&least)), high = ordered(read<std::int32_t>(&most));
    while (low < high) {
        const Int middle = high - (high - low) / 2;
        const F candidate = splat(value_at(middle));
        F total = {};
        for (Int i = 0; i < size; i += kLanes) {
            const F v = load(values + i);
            total += v >= candidate ? amount(v) : F{};
        }
        if (sum_lanes(total) >= needed) low = middle;
        else high = middle - 1;
    }
    return value_at(low);
}

// Turns logits into weights whose greatest is 1, and which are 0 outside the top k. That cut is made among the logits,
// because a high temperature rounds different logits to the same weight.
inline void to_weights(const SampleArgs& args, float* values, Int size, float top_logit) {
    float cut = -kInfinity;
    if (args.top_k > 0 && args.top_k < args.vocab_size)
        cut = highest_floor(values, size, cut, top_logit, args.top_k, [](F) { return splat(1.f); });
    const float inverse = min(1 / args.temperature, 1e30);
    for (Int i = 0; i < size; i += kLanes) {
        const F logits = load(values + i);
        store(values + i, logits >= cut ? exp((logits - top_logit) * inverse) : F{});
    }
}

// min-p and then top-p, as one least weight.
inline float least_weight(const SampleArgs& args, const float* weights, Int size) {
    const float floor = max<float>(args.min_p, 1e-30f);
    if (args.top_p >= 1) return floor;
    F total = {};
    for (Int i = 0; i < size; i += kLanes) total += load(weights + i) >= floor ? load(weights + i) : F{};
    return highest_floor(weights, size, floor, 1, sum_lanes(total) * args.top_p, [](F w) { return w; });
}

void sample(const SampleArgs& args) {
    std::int32_t top;
    float top_logit;
    largest(args.logits, args.vocab_size, 1, &top, &top_logit);
    *args.token = top_logit < kInfinity ? top : -1;
    if (args.temperature == 0 || *args.token < 0) return;

    const Int size = round_up(args.vocab_size, kLanes);
    float* weights = static_cast<float*>(scratch(1, size * sizeof(float)));
    for (Int i = 0; i < size; i += kLanes)
        store(weights + i, load_some(args.logits + i, args.vocab_size - i, -kInfinity));
    to_weights(args, weights, size, top_logit);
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
    parallel_for(args.num_threads, args.num_rows, [&](Int row) {
        const float* logits = args.logits + row * args.vocab_size;
        float* logprobs = args.logprobs + row * args.count;
        largest(logits, args.vocab_size, args.count, args.tokens + row * args.count, logprobs);
        const float top = logprobs[0];
        F total = {};
        for (Int i = 0; i < args.vocab_size; i += kLanes)
            total += exp(load_some(logits + i, args.vocab_size - i, -kInfinity) - top);
        args.normalizers[row] = top + __builtin_logf(sum_lanes(total));
        for (Int i = 0; i < args.count; ++i) logprobs[i] -= args.normalizers[row];
    });
}

}  // namespace
}  // namespace outrider
