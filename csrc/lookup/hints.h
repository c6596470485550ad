// What the last pass says about the next few tokens.
//
// A rejected draft is often a near miss, so the row after it is a fair guess at what follows the token that replaced
// it. And the runners-up for one token are often the token after. Both come from the target itself, with the whole
// context in view, and were paid for already.
#pragma once

#include "pass.h"

namespace outrider::lookup {

class Hints {
  public:
    // Level 0 is the row that chose the last token, level 1 the rows of the drafts that lost to that token, and level
    // 2 their children's. Level k therefore foretells the node of depth k in the next tree.
    static constexpr int kLevels = 3;

    struct Level {
        float weight = 0;                // the target's probability of the paths to these rows
        std::vector<Guess> guesses;      // their top tokens, averaged by that probability
        std::vector<std::uint8_t> best;  // the likeliest row's -8 log p of every token

        float logprob(Token token) const { return std::size_t(token) < best.size() ? best[token] * -0.125f : -32; }
    };

    // Null if the level had no rows, or if the text has moved on since.
    const Level* level(int index, int text_size) const {
        return text_size == text_size_ && index < kLevels && levels_[index].weight > 0 ? &levels_[index] : nullptr;
    }

    void update(const Tree& tree, const Pass& pass, int last_node, int text_size) {
        text_size_ = text_size;
        std::vector<Row> rows{{last_node, 1}};
        for (Level& level : levels_) {
            fill(level, rows, pass);
            std::vector<Row> children;
            for (const Row& row : rows) {
                for (int node = row.node + 1; node < tree.size(); ++node) {
                    if (tree.parents[node] == row.node)
                        children.push_back({node, row.weight * (pass.prob(row.node, tree.tokens[node]) + 0.002f)});
                }
            }
            rows = std::move(children);
        }
    }

  private:
    struct Row {
        int node;
        float weight;
    };

    static void fill(Level& level, const std::vector<Row>& rows, const Pass& pass) {
        level.weight = 0;
        level.guesses.clear();
        if (rows.empty()) return;
        for (const Row& row : rows) level.weight += row.weight;
        for (const Row& row : rows) {
            Guess top[kTop];
            const int count = pass.likeliest(row.node, top);
            for (int rank = 0; rank < count; ++rank)
                level.guesses.push_back({top[rank].token, top[rank].prob * row.weight / level.weight});
        }
        std::sort(level.guesses.begin(), level.guesses.end(), [](Guess a, Guess b) { return a.prob > b.prob; });
        level.guesses.resize(std::min<std::size_t>(level.guesses.size(), 3 * kTop));

        const int node =
            std::max_element(rows.begin(), rows.end(), [](Row a, Row b) { return a.weight < b.weight; })->node;
        level.best.resize(pass.vocab_size);
        round_costs(pass.row(node), pass.normalizers[node], pass.vocab_size, level.best.data());
    }

    static void round_costs(const float* __restrict logits, float normalizer, int size, std::uint8_t* __restrict out) {
        for (int token = 0; token < size; ++token) {
            const float cost = 8 * (normalizer - logits[token]) + 0.5f;
            out[token] = static_cast<std::uint8_t>(static_cast<int>(cost < 255 ? cost : 255));
        }
    }

    int text_size_ = -1;
    Level levels_[kLevels];
};

}  // namespace outrider::lookup
