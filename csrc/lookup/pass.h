// Draft trees, and what the target made of one.
#pragma once

#include <cmath>

#include "recycled.h"

namespace outrider::lookup {

// Node 0 is the last known token, and parents come before their children.
struct Tree {
    Tokens tokens;
    std::vector<int> parents;
    std::vector<float> probs;  // of being accepted, given that the parent is

    int size() const { return tokens.size(); }

    int child(int node, Token token) const {
        for (int other = node + 1; other < size(); ++other) {
            if (parents[other] == node && tokens[other] == token) return other;
        }
        return -1;
    }

    // Calls `use` with the text as it would be if `node` were accepted.
    template <class Use>
    void with_path(Tokens& text, int node, Use use) const {
        const std::size_t known = text.size();
        for (; node > 0; node = parents[node]) text.push_back(tokens[node]);
        std::reverse(text.begin() + known, text.end());
        use(Context(text));
        text.resize(known);
    }
};

// The target's output at every node of a tree.
struct Pass {
    const float* logits;  // [nodes, vocab_size]
    const Token* top;     // [nodes, num_top]; -1 where no logit is finite
    const float* normalizers;
    int vocab_size, num_top;

    const float* row(int node) const { return logits + std::size_t(node) * vocab_size; }

    float prob(int node, Token token) const {
        const float value = std::exp(row(node)[token] - normalizers[node]);
        return value >= 0 && value < 2 ? value : 0;  // not a number, if the row overflowed
    }

    int likeliest(int node, Guess* out) const {
        int count = 0;
        for (const Token* token = top + node * num_top; count < num_top && *token >= 0; ++token)
            out[count++] = {*token, prob(node, *token)};
        return count;
    }
};

}  // namespace outrider::lookup
