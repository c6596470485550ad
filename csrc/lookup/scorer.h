// A small net that gives each candidate its chance of being the target's next token.
//
// The chances are a softmax over the candidates' scores and a score of 0 for "none of them", so they add up to less
// than 1. Every token that the target emits is a training example, which adapts the net to the model and its work.
#pragma once

#include <cmath>
#include <cstring>
#include <stdexcept>

#include "features.h"

namespace outrider::lookup {

class Scorer {
  public:
    static constexpr int kWide = 48, kNarrow = 16;

    // As scripts/fit_scorer.py writes them, end to end.
    struct Weights {
        float first[kNumFeatures][kWide];
        float second[kWide][kNarrow];
        float second_bias[kNarrow];
        float third[kNarrow];
    };

    void load(const float* values, std::size_t count) {
        if (count * sizeof(float) != sizeof(Weights)) throw std::invalid_argument("the scorer's weights do not fit it");
        std::memcpy(&weights_, values, sizeof(Weights));
        fitted_ = weights_;
    }

    // Valid until the next call.
    const float* probs(const Candidates& candidates) {
        float shared[kWide] = {}, top = 0;
        add_rows(candidates.shared(), kNumFeatures - kNumOwnFeatures, weights_.first + kNumOwnFeatures, shared);
        for (int i = 0; i < candidates.size(); ++i) {
            std::copy_n(shared, kWide, wide_[i]);
            add_rows(candidates[i].data(), kNumOwnFeatures, weights_.first, wide_[i]);
            for (float& value : wide_[i]) value = std::max(value, 0.f);
            std::copy_n(weights_.second_bias, kNarrow, narrow_[i]);
            add_rows(wide_[i], kWide, weights_.second, narrow_[i]);
            probs_[i] = 0;
            for (int unit = 0; unit < kNarrow; ++unit)
                probs_[i] += std::max(narrow_[i][unit], 0.f) * weights_.third[unit];
            top = std::max(top, probs_[i]);
        }
        float total = std::exp(-top);
        for (int i = 0; i < candidates.size(); ++i) total += probs_[i] = std::exp(probs_[i] - top);
        for (int i = 0; i < candidates.size(); ++i) probs_[i] /= total;
        return probs_;
    }

    // One step of gradient descent. `chosen` is -1 if no candidate was right.
    void learn(const Candidates& candidates, int chosen) {
        probs(candidates);
        float shared[kWide] = {};
        for (int i = 0; i < candidates.size(); ++i) {
            const float error = (i == chosen) - probs_[i];
            if (!std::isfinite(error)) return void(weights_ = fitted_);
            if (std::abs(error) < 0.004f) continue;
            float narrow[kNarrow], wide[kWide];
            for (int unit = 0; unit < kNarrow; ++unit) {
                narrow[unit] = narrow_[i][unit] > 0 ? kRate * error * weights_.third[unit] : 0;
                weights_.third[unit] += kRate * error * std::max(narrow_[i][unit], 0.f);
                weights_.second_bias[unit] += narrow[unit];
            }
            for (int unit = 0; unit < kWide; ++unit) {
                wide[unit] = 0;
                for (int j = 0; wide_[i][unit] > 0 && j < kNarrow; ++j)
                    wide[unit] += weights_.second[unit][j] * narrow[j];
                shared[unit] += wide[unit];
            }
            add_outer(wide_[i], kWide, narrow, weights_.second);
            add_outer(candidates[i].data(), kNumOwnFeatures, wide, weights_.first);
        }
        add_outer(candidates.shared(), kNumFeatures - kNumOwnFeatures, shared, weights_.first + kNumOwnFeatures);
        if (++num_steps_ % kRelaxEvery == 0) relax();
    }

  private:
    static constexpr float kRate = 0.001f;
    static constexpr unsigned kRelaxEvery = 64;

    // Most inputs are 0. Listing the others first spares a mispredicted branch for each.
    template <int Width>
    static void add_rows(const float* inputs, int count, const float (*rows)[Width], float* out) {
        int used[std::max<int>(kNumFeatures, kWide)], num_used = 0;
        for (int input = 0; input < count; ++input) used[num_used] = input, num_used += inputs[input] != 0;
        typedef float Four __attribute__((vector_size(16), aligned(4)));
        Four sums[Width / 4];
        std::memcpy(sums, out, sizeof sums);
        for (int i = 0; i < num_used; ++i) {
            const Four* row = reinterpret_cast<const Four*>(rows[used[i]]);
            for (int j = 0; j < Width / 4; ++j) sums[j] += row[j] * inputs[used[i]];
        }
        std::memcpy(out, sums, sizeof sums);
    }

    template <int Width>
    static void add_outer(const float* inputs, int count, const float* __restrict steps, float (*rows)[Width]) {
        for (int input = 0; input < count; ++input) {
            const float value = inputs[input];
            for (int j = 0; value != 0 && j < Width; ++j) rows[input][j] += value * steps[j];
        }
    }

    // Drifts back towards the fitted weights, so that months of one kind of work do not erase the others.
    void relax() {
        float* values = reinterpret_cast<float*>(&weights_);
        const float* fitted = reinterpret_cast<const float*>(&fitted_);
        for (std::size_t i = 0; i < sizeof(Weights) / sizeof(float); ++i) values[i] += 0.002f * (fitted[i] - values[i]);
    }

    Weights weights_, fitted_;
    unsigned num_steps_ = 0;
    float wide_[Candidates::kMost][kWide], narrow_[Candidates::kMost][kNarrow], probs_[Candidates::kMost];
};

}  // namespace outrider::lookup
