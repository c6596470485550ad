// Builds one request's draft tree from the drafters' probabilities, within the request's grammar.
#pragma once

#include <memory>
#include <queue>
#include <tuple>

#include "mixer.h"

namespace outrider::drafting {

struct Budget {
    std::vector<double> min_probs;  // one for each draft that is wanted
    // A fixed tree: each node's parent (0 is the root) and its rank there.
    std::optional<std::vector<std::pair<int, int>>> shape;
    bool chains;
};

// A drafter's id is its index among the learned ones and then the matching ones.
struct Drafters {
    std::vector<Learned*> learned;
    bool calibrated;  // Whether there is one matching drafter, whose probabilities need no mixer.
    bool guided;      // Whether the matching drafter only suggests nodes for a draft model to run.
};

// What is known of the token after a path.
struct Node {
    Path path;
    Node* parent = nullptr;
    std::map<Token, std::unique_ptr<Node>> children;
    std::map<int, Probs> probs;   // by drafter id
    std::optional<Probs> ranked;  // `probs` mixed
    bool forced = false;          // Whether the grammar leaves no choice.

    int depth() const { return path.size(); }
    bool has(int drafter_id) const { return probs.count(drafter_id); }

    Node* child(Token token) {
        std::unique_ptr<Node>& child = children[token];
        if (!child) {
            child = std::make_unique<Node>();
            child->path = path, child->parent = this;
            child->path.push_back(token);
        }
        return child.get();
    }

    void drop_rankings() {
        ranked.reset();
        for (auto& child : children) child.second->drop_rankings();
    }
};

// A tree's nodes, the root first and parents before their children.
struct DraftTree {
    struct Entry {
        Node* node;
        int parent;
        double prob, path_prob;
    };
    std::vector<Entry> entries;

    explicit DraftTree(Node* root) : entries{{root, -1, 1, 1}} {}
    int size() const { return entries.size(); }
    const Entry& operator[](int index) const { return entries[index]; }

    void add(int parent, Candidate one) {
        entries.push_back(
            {entries[parent].node->child(one.token), parent, one.prob, entries[parent].path_prob * one.prob});
    }
};

// A request's nodes in one step. They outlive the step's drafting, so that the mixer can learn from them.
class NodeSet {
  public:
    // Only drafters with an id below `num_mixed` take part. One with `calibrated_id` needs no mixer if it is alone.
    NodeSet(Mixer& mixer, int num_mixed, std::optional<int> calibrated_id)
        : mixer_(&mixer), num_mixed_(num_mixed), calibrated_id_(calibrated_id) {}

    Node* root() const { return root_.get(); }

    Probs mix(const Node& node) const {
        const Mixer::Inputs inputs = inputs_of(node);
        return needs_mixer(inputs) ? mixer_->ranked(inputs) : inputs.empty() ? Probs{} : *inputs[0].second;
    }

    // Trains the mixer on the tokens that the target emitted.
    void learn(const Tokens& tokens) {
        Node* node = root();
        for (const Token token : tokens) {
            if (const Mixer::Inputs inputs = inputs_of(*node); !node->forced && needs_mixer(inputs))
                mixer_->update(inputs, token);
            node = node->child(token);
        }
    }

  private:
    Mixer::Inputs inputs_of(const Node& node) const {
        Mixer::Inputs inputs;
        for (const auto& [id, probs] : node.probs) {
            if (id < num_mixed_ && !probs.empty()) inputs.push_back({id, &probs});
        }
        return inputs;
    }

    bool needs_mixer(const Mixer::Inputs& inputs) const {
        return inputs.size() > 1 || (inputs.size() == 1 && inputs[0].first != calibrated_id_);
    }

    std::unique_ptr<Node> root_ = std::make_unique<Node>();
    Mixer* mixer_;
    int num_mixed_;
    std::optional<int> calibrated_id_;
};

// Collects the drafters' probabilities for one request in one step, and builds trees from those it has so far.
class TreeBuilder {
  public:
    TreeBuilder(const Drafters& drafters, const Request& request, const Budget& budget, Mixer& mixer, int top_k)
        : request(request),
          nodes(mixer, drafters.learned.size() + (drafters.guided ? 0 : request.matchers.size()),
                drafters.calibrated && !request.grammar ? std::optional<int>(drafters.learned.size()) : std::nullopt),
          num_expanded(drafters.learned.size()),
          drafters_(drafters),
          budget_(budget),
          top_k_(top_k),
          max_depth_(request.num_left - 1) {}  // A step also yields a token that is no draft.

    const Request& request;
    NodeSet nodes;
    std::vector<int> num_expanded;  // by each learned drafter

    // The budget's fixed shape, or else the likeliest nodes in descending order of probability.
    DraftTree build(bool with_guide = false) {
        if (budget_.shape) return fill_shape(with_guide).first;
        DraftTree tree(nodes.root());
        using Offer = std::tuple<double, int, int>;  // minus the path's probability, the parent and the rank
        std::priority_queue<Offer, std::vector<Offer>, std::greater<>> offers;
        const auto offer = [&](int parent, int rank) {
            if (tree[parent].node->depth() >= max_depth_) return;
            if (const Probs& probs = ranked(*tree[parent].node, with_guide); std::size_t(rank) < probs.size())
                offers.push({-tree[parent].path_prob * probs[rank].prob, parent, rank});
        };
        for (const double min_prob : budget_.min_probs) {
            offer(tree.size() - 1, 0);
            if (offers.empty() || -std::get<0>(offers.top()) < min_prob) break;
            const auto [priority, parent, rank] = offers.top();
            offers.pop();
            tree.add(parent, ranked(*tree[parent].node, with_guide)[rank]);
            if (!budget_.chains) offer(parent, rank + 1);
        }
        return tree;
    }

    // The fixed shape as far as there are candidates, and those of its nodes that should have children.
    std::pair<DraftTree, std::vector<int>> fill_shape(bool with_guide) {
        DraftTree tree(nodes.root());
        std::vector<int> indices{0}, parents;  // `indices` has -1 for a node of the shape that the tree lacks
        for (const auto& [shape_parent, rank] : *budget_.shape) {
            const int parent = indices.at(shape_parent);
            indices.push_back(-1);
            if (parent < 0 || tree[parent].node->depth() >= max_depth_) continue;
            parents.push_back(parent);
            if (const Probs& probs = ranked(*tree[parent].node, with_guide); std::size_t(rank) < probs.size()) {
                indices.back() = tree.size();
                tree.add(parent, probs[rank]);
            }
        }
        std::sort(parents.begin(), parents.end());
        parents.erase(std::unique(parents.begin(), parents.end()), parents.end());
        return {std::move(tree), std::move(parents)};
    }

    // The tokens expected from an earlier tree's first `size` drafts, by the current probabilities.
    double expected_tokens(const DraftTree& tree, int size) {
        std::vector<double> path_probs{1};
        double sum = 0;
        for (int index = 1; index <= size; ++index) {
            const auto [node, parent, prob, path_prob] = tree[index];
            const Candidate* now = find(ranked(*node->parent), node->path.back());
            sum += path_probs.emplace_back(now ? path_probs[parent] * now->prob : 0);
        }
        return sum;
    }

    // Those of the wanted nodes that a learned drafter has not run yet, and can run in its next pass.
    std::vector<int> expandable(int id, const DraftTree& tree, const std::vector<int>& wanted) {
        Learned& drafter = *drafters_.learned[id];
        std::optional<int> room;
        std::vector<int> chosen;
        for (const int index : wanted) {
            const Node& node = *tree[index].node;
            if (node.has(id) || node.depth() >= max_depth_) continue;
            if (!room) room = drafter.max_nodes(request.index) - num_expanded[id];
            if (int(chosen.size()) >= *room) break;
            const bool with_parent = std::count(chosen.begin(), chosen.end(), tree[index].parent);
            if (!node.parent || (drafter.expands != Learned::Expands::kBlock && node.parent->has(id)) ||
                (drafter.expands == Learned::Expands::kSubtree && with_parent))
                chosen.push_back(index);
        }
        return chosen;
    }

    // Stores the result of a learned drafter's pass, and drops the rankings that it outdates.
    void add_probs(int id, const std::vector<Node*>& expanded, std::vector<Probs> probs) {
        num_expanded[id] += expanded.size();
        Learned& drafter = *drafters_.learned[id];
        if (drafter.expands == Learned::Expands::kBlock) {
            nodes.root()->probs[id] = probs.at(0);
            nodes.root()->drop_rankings();
            probs_by_depth_[id] = std::move(probs);
            return;
        }
        std::vector<Node*> fresh = expanded;
        for (std::size_t i = 0; i < expanded.size(); ++i) {
            expanded[i]->probs[id] = std::move(probs.at(i));
            expanded[i]->ranked.reset();
            // The pass may also tell more about the token after a node's parent.
            Node* parent = expanded[i]->parent;
            if (!drafter.infers_nodes || !parent || std::count(fresh.begin(), fresh.end(), parent)) continue;
            fresh.push_back(parent);
            if (auto revised = drafter.without_pass(request.index, parent->path, top_k_))
                parent->probs[id] = std::move(*revised), parent->ranked.reset();
        }
    }

  private:
    static constexpr int kGrammarId = -1;          // The grammar's hints are mixed in like a drafter's probabilities.
    static constexpr int kTopKBeforeGrammar = 24;  // from a matching drafter, because a grammar may forbid most
    // If a grammar allows less of a drafter's mass than this, that is noise and is not scaled up to 1.
    static constexpr double kMinAllowedMass = 0.02;

    int num_learned() const { return drafters_.learned.size(); }

    // The candidates for the token after a node. `with_guide` falls back on the guide's where there are none.
    const Probs& ranked(Node& node, bool with_guide = false) {
        if (!node.ranked && request.grammar) {
            const std::optional<Token> forced = request.grammar->forced(node.path);
            node.forced = forced || !request.grammar->goes_on(node.path);
            if (node.forced) node.ranked = forced ? Probs{{*forced, 1}} : Probs{};
        }
        if (!node.ranked) {
            add_learned_probs(node);
            if (!drafters_.guided) add_matching_probs(node);
            if (request.grammar && !node.has(kGrammarId)) node.probs[kGrammarId] = request.grammar->hint(node.path);
            node.ranked = nodes.mix(node);
        }
        if (!node.ranked->empty() || node.forced || !(with_guide && drafters_.guided)) return *node.ranked;
        add_matching_probs(node);
        return node.probs.at(num_learned());
    }

    void add_learned_probs(Node& node) {
        for (const auto& [id, by_depth] : probs_by_depth_) {
            if (node.path.size() < by_depth.size()) node.probs[id] = by_depth[node.depth()];
        }
        for (int id = 0; id < num_learned(); ++id) {
            Learned& drafter = *drafters_.learned[id];
            if (drafter.infers_nodes && !node.has(id) && (!node.parent || node.parent->has(id))) {
                if (auto probs = drafter.without_pass(request.index, node.path, top_k_))
                    node.probs[id] = std::move(*probs);
            }
            if (request.grammar && node.has(id)) node.probs[id] = within_grammar(node.probs[id], node.path);
        }
    }

    void add_matching_probs(Node& node) {
        int id = num_learned();
        for (Matcher* matcher : request.matchers) {
            if (!node.has(id)) {
                node.probs[id] =
                    request.grammar
                        ? within_grammar(matcher->after(node.path, std::max(top_k_, kTopKBeforeGrammar)), node.path)
                        : matcher->after(node.path, top_k_);
            }
            ++id;
        }
    }

    // The likeliest tokens that the grammar allows, renormalised without those that it forbids.
    Probs within_grammar(const Probs& probs, const Path& path) {
        Tokens tokens;
        for (const Candidate& one : probs) tokens.push_back(one.token);
        Probs allowed;
        for (const Token token : request.grammar->allowed(path, tokens)) {
            if (const Candidate* one = find(probs, token)) allowed.push_back(*one);
        }
        const double left = std::max(1 - total(probs) + total(allowed), kMinAllowedMass);
        allowed.resize(std::min<std::size_t>(allowed.size(), top_k_));
        for (Candidate& one : allowed) one.prob = std::min(one.prob / left, 1.0);
        return allowed;
    }

    const Drafters& drafters_;
    const Budget& budget_;
    const int top_k_, max_depth_;
    std::map<int, std::vector<Probs>> probs_by_depth_;  // for each block drafter
};

}  // namespace outrider::drafting
