// Mixes several drafters' probabilities into one calibrated distribution.
//
// A token's score is a weighted sum of its log-probabilities, and "none of these" has a score too. The weights are
// learned online from the tokens that the target emits. So an underconfident drafter is sharpened, two that agree
// reinforce each other, and one that knows nothing is soon ignored.
#pragma once

#include <cmath>
#include <map>

#include "drafters.h"

namespace outrider::drafting {

class Mixer {
  public:
    using Inputs = std::vector<std::pair<int, const Probs*>>;  // by ascending drafter id; none is empty

    // The sort is stable, so ties keep the drafter's own order.
    Probs ranked(const Inputs& inputs) {
        const Features features(inputs);
        const std::vector<double> probs = softmax(weights_for(inputs), features);
        Probs ranked;
        for (std::size_t row = 0; row < features.tokens.size(); ++row)
            ranked.push_back({features.tokens[row], probs[row]});
        std::stable_sort(ranked.begin(), ranked.end(), [](Candidate a, Candidate b) { return a.prob > b.prob; });
        return ranked;
    }

    // One step of RMSProp on a softmax regression.
    void update(const Inputs& inputs, Token token) {
        const Features features(inputs);
        std::vector<Weight>& weights = weights_for(inputs);
        const std::vector<double> probs = softmax(weights, features);
        const std::size_t right = features.row_of(token);
        for (std::size_t column = 0; column < weights.size(); ++column) {
            double gradient = features.at(right, column);
            for (std::size_t row = 0; row < probs.size(); ++row) gradient -= probs[row] * features.at(row, column);
            Weight& weight = weights[column];
            weight.squares = kDecay * weight.squares + gradient * gradient + 0.01;
            const double value = weight.value + kLearningRate * gradient / std::sqrt(weight.squares);
            weight.value = column ? std::clamp(value, 0.02, 4.0) : std::clamp(value, -6.0, 12.0);
        }
    }

  private:
    static constexpr double kLearningRate = 0.25, kDecay = 0.997;

    struct Weight {
        double value, squares = 4;
    };

    // A row for each token that any drafter lists, and a last one for all other tokens. Column 0 marks that last row,
    // and each further column holds one drafter's log-probabilities.
    struct Features {
        explicit Features(const Inputs& inputs) : width(inputs.size() + 1) {
            for (const auto& input : inputs) {
                for (const Candidate& one : *input.second) {
                    if (row_of(one.token) == tokens.size()) tokens.push_back(one.token);
                }
            }
            values.resize((tokens.size() + 1) * width);
            values[tokens.size() * width] = 1;
            const double smoothing = width > 2 ? 2e-3 : 1e-9;  // It keeps a drafter from ruling out another's token.
            for (std::size_t column = 1; column < width; ++column) {
                const Probs& probs = *inputs[column - 1].second;
                const double remainder = std::max(1 - total(probs), 0.0);
                double least = remainder;
                for (const Candidate& one : probs) least = std::min(least, one.prob);
                for (std::size_t row = 0; row < tokens.size(); ++row) {
                    const Candidate* listed = find(probs, tokens[row]);
                    values[row * width + column] = std::log((listed ? listed->prob : 0.3 * least) + smoothing);
                }
                values[tokens.size() * width + column] = std::log(remainder + smoothing);
            }
        }

        std::size_t row_of(Token token) const {
            return std::find(tokens.begin(), tokens.end(), token) - tokens.begin();
        }
        double at(std::size_t row, std::size_t column) const { return values[row * width + column]; }

        std::size_t width;
        Tokens tokens;
        std::vector<double> values;
    };

    static std::vector<double> softmax(const std::vector<Weight>& weights, const Features& features) {
        std::vector<double> scores(features.tokens.size() + 1);
        for (std::size_t row = 0; row < scores.size(); ++row) {
            for (std::size_t column = 0; column < weights.size(); ++column)
                scores[row] += weights[column].value * features.at(row, column);
        }
        const double top = *std::max_element(scores.begin(), scores.end());
        double sum = 0;
        for (double& score : scores) sum += score = std::exp(score - top);
        for (double& score : scores) score /= sum;
        return scores;
    }

    std::vector<Weight>& weights_for(const Inputs& inputs) {
        std::vector<int> ids;
        for (const auto& input : inputs) ids.push_back(input.first);
        std::vector<Weight>& weights = weights_[ids];
        if (weights.empty()) {
            weights.assign(ids.size() + 1, {std::min(1.0, 1.2 / ids.size())});
            weights[0].value = 0;
        }
        return weights;
    }

    std::map<std::vector<int>, std::vector<Weight>> weights_;  // by the ids of the drafters that have candidates
};

}  // namespace outrider::drafting
