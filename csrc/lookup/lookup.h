// The lookup drafter: one tree from matches, recycled top tokens, the phrase prior and a prediction.
#pragma once

#include "evidence.h"
#include "grow.h"
#include "scorer.h"

namespace outrider::lookup {
namespace {

class Lookup {
  public:
    // For fitting the scorer: each example's candidates, one row of all features each, and which was right.
    struct Examples {
        std::vector<float> features;
        std::vector<int> sizes, chosen;
    };

    explicit Lookup(const Corpus& corpus) : corpus_(corpus) {}

    Scorer scorer;
    std::shared_ptr<const Prior> prior;
    std::unique_ptr<Examples> examples;  // null unless recording

    Tree propose(Sequence& sequence, const Budget& budget) {
        const int known = sequence.size();
        std::vector<Cursor> cursors{sequence.cursor};
        const auto guess = [&](const Tree& tree, int node, Context context, std::vector<Guess>& guesses) {
            cursors.resize(tree.size());
            if (node) cursors[node] = sequence.prediction.advance(cursors[tree.parents[node]], context);
            gather(sequence, context, context.size - known + 1, cursors[node]);
            const float* probs = scorer.probs(candidates_);
            for (int i = 0; i < candidates_.size(); ++i) guesses.push_back({candidates_.token(i), probs[i]});
        };
        return Grower(sequence.text, guess).grow(budget);
    }

    // The likeliest tokens after the text and then `path`.
    std::vector<Guess> guess(Sequence& sequence, const Tokens& path, int count) {
        const int known = sequence.size();
        Cursor cursor = sequence.cursor;
        for (const Token token : path) {
            sequence.text.push_back(token);
            cursor = sequence.prediction.advance(cursor, sequence.text);
        }
        gather(sequence, sequence.text, path.size() + 1, cursor);
        sequence.text.resize(known);
        const float* probs = scorer.probs(candidates_);
        std::vector<Guess> guesses;
        for (int i = 0; i < candidates_.size(); ++i) guesses.push_back({candidates_.token(i), probs[i]});
        const auto end = guesses.begin() + std::min(count, candidates_.size());
        std::partial_sort(guesses.begin(), end, guesses.end(), [](Guess a, Guess b) { return a.prob > b.prob; });
        return {guesses.begin(), end};
    }

    // `sequence` must still end at the tree's root. It is then extended by the tokens that the pass gave.
    void observe(Sequence& sequence, const Tree& tree, const Pass& pass, const Tokens& new_tokens) {
        learn(sequence, new_tokens);  // first, while the sources hold only what they held when the tree was drafted
        std::vector<bool> accepted(tree.size());
        int last_node = 0;
        accepted[0] = true;
        for (std::size_t i = 0; i + 1 < new_tokens.size(); ++i) {
            last_node = tree.child(last_node, new_tokens[i]);
            if (last_node < 0) throw std::invalid_argument("the new tokens are not a path of the tree");
            accepted[last_node] = true;
        }
        for (int node = 0; node < tree.size(); ++node) {
            Guess top[kTop];
            const int count = pass.likeliest(node, top);
            tree.with_path(sequence.text, node, [&](Context context) {
                recycled_.add(context, sequence.salt, sequence.id, top, count, accepted[node] ? 1 : kRejectedWeight);
            });
        }
        sequence.extend(new_tokens);
        sequence.hints.update(tree, pass, last_node, sequence.size());
    }

  private:
    static constexpr float kRejectedWeight = 0.4f;

    void gather(const Sequence& sequence, Context context, int depth, const Cursor& cursor) {
        const Sources sources{prior.get(), corpus_, recycled_};
        Evidence(sources, sequence, context, depth, candidates_).gather(cursor);
    }

    void learn(Sequence& sequence, const Tokens& new_tokens) {
        const int known = sequence.size();
        Cursor cursor = sequence.cursor;
        for (const Token token : new_tokens) {
            gather(sequence, sequence.text, sequence.size() - known + 1, cursor);
            scorer.learn(candidates_, candidates_.find(token));
            if (examples) record(candidates_.find(token));
            sequence.text.push_back(token);
            cursor = sequence.prediction.advance(cursor, sequence.text);
        }
        sequence.text.resize(known);
    }

    void record(int chosen) {
        std::vector<float>& features = examples->features;
        for (int i = 0; i < candidates_.size(); ++i) {
            const float* shared = candidates_.shared();
            features.insert(features.end(), candidates_[i].begin(), candidates_[i].end());
            features.insert(features.end(), shared, shared + (kNumFeatures - kNumOwnFeatures));
        }
        examples->sizes.push_back(candidates_.size());
        examples->chosen.push_back(chosen);
    }

    const Corpus& corpus_;
    Recycled recycled_;
    Candidates candidates_;
};

}  // namespace
}  // namespace outrider::lookup
