// Grows a draft tree from any source of guesses.
#pragma once

#include <queue>

#include "pass.h"

namespace outrider::lookup {

struct Budget {
    std::vector<float> min_probs;            // one for each draft that is wanted
    std::vector<std::pair<int, int>> shape;  // if not empty: each node's parent (0 is the root) and its rank there
};

// `guess(tree, node, context, guesses)` lists what may follow a node. It is called at most once for each node, and
// for a parent before its child.
template <class Guesser>
class Grower {
  public:
    Grower(Tokens& text, Guesser guess) : text_(text), guess_(guess), tree_{{text.back()}, {-1}, {1}} {}

    Tree grow(const Budget& budget) {
        budget.shape.empty() ? grow_best_first(budget) : fill_shape(budget);
        return std::move(tree_);
    }

  private:
    std::vector<Guess> guesses_after(int node) {
        std::vector<Guess> guesses;
        tree_.with_path(text_, node, [&](Context context) { guess_(tree_, node, context, guesses); });
        return guesses;
    }

    int add(int parent, Guess guess) {
        tree_.tokens.push_back(guess.token);
        tree_.parents.push_back(parent);
        tree_.probs.push_back(guess.prob);
        return tree_.size() - 1;
    }

    // A child is never likelier than its parent, so the likeliest nodes form a tree, and the best tree of its size.
    void grow_best_first(const Budget& budget) {
        struct Offer {
            float path_prob;
            int parent;
            Guess guess;
            bool operator<(const Offer& other) const { return path_prob < other.path_prob; }
        };
        std::priority_queue<Offer> offers;
        float path_prob = 1;
        for (int node = 0; node < static_cast<int>(budget.min_probs.size());) {
            for (const Guess& guess : guesses_after(node)) {
                if (path_prob * guess.prob >= budget.min_probs[node])
                    offers.push({path_prob * guess.prob, node, guess});
            }
            if (offers.empty() || offers.top().path_prob < budget.min_probs[node]) break;
            path_prob = offers.top().path_prob;
            node = add(offers.top().parent, offers.top().guess);
            offers.pop();
        }
    }

    void fill_shape(const Budget& budget) {
        std::vector<int> nodes{0};  // in the tree, for each node of the shape; -1 where guesses ran out
        std::vector<Guess> ranked;
        int ranked_for = -1;
        for (const auto& [shape_parent, rank] : budget.shape) {
            const int parent = nodes.at(shape_parent);
            if (parent >= 0 && parent != ranked_for) {  // siblings are listed together
                ranked = guesses_after(ranked_for = parent);
                std::stable_sort(ranked.begin(), ranked.end(), [](Guess a, Guess b) { return a.prob > b.prob; });
            }
            nodes.push_back(parent >= 0 && std::size_t(rank) < ranked.size() ? add(parent, ranked[rank]) : -1);
        }
    }

    Tokens& text_;
    Guesser guess_;
    Tree tree_;
};

}  // namespace outrider::lookup
