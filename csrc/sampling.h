// Choosing a token from a row of logits, and listing the likeliest ones. Ties go to the lower id.
#pragma once

#include "noise.h"
#include "threads.h"

namespace outrider {
namespace {

constexpr Int kMostSelected = 128;  // A larger top k is found sooner by bisection.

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

// The vectors of a row that may still hold the chosen token. Those that are left out would add only zeros to each sum.
struct Candidates {
    F* values;
    std::int32_t* firsts;  // each vector's first token
    Int count;

    // Copies the vectors that have a value at or above `floor`. `from` may be these candidates themselves.
    void keep(const Candidates from, float floor) {
        count = 0;
        for (Int i = 0; i < from.count; ++i) {
            const F v = from.values[i];
            values[count] = v, firsts[count] = from.firsts[i];
            count += any(v >= floor);
        }
    }
};

// The greatest floor in least..most for which the values at or above it still amount to `needed`, by bisection. The
// candidates below it are dropped on the way.
template <class Amount>
float highest_floor(Candidates& candidates, float least, float most, float needed, Amount amount) {
    const auto value_at = [](Int place) {
        const std::int32_t bits = ordered(place);
        return read<float>(&bits);
    };
    Int low = ordered(read<std::int32_t>(&least)), high = ordered(read<std::int32_t>(&most));
    while (low < high) {
        const Int middle = high - (high - low) / 2;
        const F floor = splat(value_at(middle));
        F total = {};
        for (Int i = 0; i < candidates.count; ++i)
            total += candidates.values[i] >= floor ? amount(candidates.values[i]) : F{};
        if (sum_lanes(total) >= needed) candidates.keep(candidates, value_at(low = middle));
        else high = middle - 1;
    }
    return value_at(low);
}

// The logits in the top k. That cut is made among them, because a high temperature rounds different logits to one
// weight.
inline Candidates top_k_logits(const SampleArgs& args, float top_logit, float& cut) {
    const Int count = ceil_div(args.vocab_size, kLanes);
    auto* values = static_cast<F*>(scratch(1, count * (sizeof(F) + sizeof(std::int32_t))));
    Candidates candidates{values, reinterpret_cast<std::int32_t*>(values + count), 0};
    const bool cuts = args.top_k > 0 && args.top_k < args.vocab_size;
    if (cuts && args.top_k <= kMostSelected) {
        std::int32_t tokens[kMostSelected];
        float logits[kMostSelected];
        largest(args.logits, args.vocab_size, args.top_k, tokens, logits);
        cut = logits[args.top_k - 1];
    }
    for (Int first = 0; first < args.vocab_size; first += kLanes) {
        const F v = load_some(args.logits + first, args.vocab_size - first, -kInfinity);
        values[candidates.count] = v, candidates.firsts[candidates.count] = first;
        candidates.count += any(v >= cut);
    }
    if (cuts && args.top_k > kMostSelected)
        cut = highest_floor(candidates, cut, top_logit, args.top_k, [](F) { return splat(1.f); });
    return candidates;
}

// min-p and then top-p, as one least weight.
inline float least_weight(const SampleArgs& args, Candidates& weights) {
    const float floor = max<float>(args.min_p, 1e-30f);
    if (args.top_p >= 1) return floor;
    F total = {};
    for (Int i = 0; i < weights.count; ++i) total += weights.values[i] >= floor ? weights.values[i] : F{};
    return highest_floor(weights, floor, 1, sum_lanes(total) * args.top_p, [](F w) { return w; });
}

void sample(const SampleArgs& args) {
    std::int32_t top;
    float top_logit, cut = -kInfinity;
    largest(args.logits, args.vocab_size, 1, &top, &top_logit);
    *args.token = top_logit < kInfinity ? top : -1;
    if (args.temperature == 0 || *args.token < 0) return;

    Candidates weights = top_k_logits(args, top_logit, cut);
    const float inverse = min(1 / args.temperature, 1e30);
    for (Int i = 0; i < weights.count; ++i)
        weights.values[i] = weights.values[i] >= cut ? exp((weights.values[i] - top_logit) * inverse) : F{};
    const float floor = least_weight(args, weights);

    const Noise noise(args.key, args.position);
    double best = noise.exponential(top);
    for (Int i = 0; i < weights.count; ++i) {
        // A draw exceeds the uniform number behind it, which rules out nearly every token without a logarithm.
        const F w = weights.values[i];
        const std::int32_t first = weights.firsts[i];
        const F uniform = to_float((I)(noise.bits((U)(lane_numbers() + first)) >> 8)) * 0x1p-24f;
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
