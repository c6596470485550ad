// Schedules the learned drafters' passes in one step: which nodes each expands, and when to stop.
//
// A matching drafter gives probabilities after any path at once, but a learned one needs a pass. So a step alternates:
// build the best tree from the probabilities so far, and have a learned drafter expand its likeliest new nodes. Where
// lookup is confident the tree is already several levels deep, and one pass of a draft model advances through them all.
#pragma once

#include <chrono>

#include "depth_controller.h"
#include "tree_builder.h"

namespace outrider::drafting {

constexpr int kSpareSlots = 48;    // for nodes that are expanded and then left out of the tree
constexpr int kShortBacklog = 12;  // A backlog of up to this many rows runs in the same pass as the root.

struct Limits {
    int top_k;           // candidates from each drafter at each node
    int nodes_per_pass;  // for each request
    int max_passes;      // of each drafter in a step
};

class Passes {
  public:
    Passes(const Drafters& drafters, std::vector<TreeBuilder>& builders, Limits limits)
        : drafters_(drafters), builders_(builders), limits_(limits) {}

    std::vector<DraftTree> trees;
    double seconds = 0;  // that the controllers allowed

    void build_trees() { trees = built(false); }

    // Runs passes, whatever they cost, until every drafter has expanded every inner node of the shape.
    void expand_fixed_shape() {
        for (Learned* drafter : drafters_.learned) {
            for (const TreeBuilder& builder : builders_) {
                if (drafter->max_nodes(builder.request.index)) drafter->catch_up(builder.request.index);
            }
        }
        for (bool done = false; !std::exchange(done, true);) {
            for (int id = 0; id < int(drafters_.learned.size()); ++id) {
                std::vector<Expansion> expansions;
                for (TreeBuilder& builder : builders_) {
                    if (Expansion one = plan_fixed(id, builder); !one.nodes.empty())
                        expansions.push_back(std::move(one));
                }
                if (!expansions.empty()) run(id, expansions), done = false;
            }
        }
    }

    // Improves the trees with as many passes as the controller allows. `row_costs[n]` is the cost of verifying n
    // drafts.
    void expand_adaptively(int id, DepthController& controller, const std::vector<double>& row_costs) {
        Learned& drafter = *drafters_.learned[id];
        Choice choice = best_sizes(row_costs);
        for (int pass_index = 0; pass_index < limits_.max_passes; ++pass_index) {
            const double cost = row_costs.at(choice.count);
            const double one_more = row_costs[std::min(choice.count + 1, row_costs.size() - 1)] - cost;
            std::vector<Expansion> expansions =
                plan(id, pass_index, std::max(controller.min_prob(pass_index), kRowMargin * one_more));
            Totals sum;
            while (!expansions.empty()) {
                sum = totals(expansions);
                if (controller.allows(pass_index, sum.mass, sum.rows, sum.backlog, sum.steps_left)) break;
                // Requests are dropped from the longest backlog down, so that one long prompt does not hold up others.
                expansions.back().backlog ? expansions.pop_back() : expansions.clear();
            }
            if (expansions.empty()) break;
            const double started = now();
            double clock = started;
            if (sum.backlog) {
                for (const Expansion& one : expansions) drafter.catch_up(one.builder->request.index);
                controller.record_backlog(sum.backlog, (clock = now()) - started);
            }
            run(id, expansions);
            // The old trees are valued by the new probabilities too. The gain then measures the better choice of nodes,
            // and not whether this text turned out to be easy.
            double before = -cost;
            for (std::size_t i = 0; i < trees.size(); ++i)
                before += builders_[i].expected_tokens(trees[i], choice.sizes[i]);
            build_trees();
            choice = best_sizes(row_costs);
            controller.record_pass(pass_index, sum.mass, choice.gain - before, sum.rows, now() - clock);
            seconds += now() - started;
        }
    }

  private:
    // A node is expanded only if it is this much likelier than its children must be to earn a row.
    static constexpr double kRowMargin = 1.3;
    // In a fixed shape, a node this likely to stay is expanded before its place is certain.
    static constexpr double kMinEarlyProb = 0.15;
    static constexpr int kTypicalAnswer = 160;  // tokens

    // One request's part of a pass.
    struct Expansion {
        TreeBuilder* builder;
        std::vector<Node*> nodes;
        double mass = 0;
        int rows = 0, backlog = 0;  // The backlog's rows run beforehand.
    };

    struct Totals {
        double mass = 0, steps_left = 0;
        int rows = 0, backlog = 0;
    };

    // How many drafts of each tree are worth verifying, and the tokens that they gain net of their cost.
    struct Choice {
        std::vector<int> sizes;
        std::size_t count = 0;
        double gain = 0;
    };

    static double now() {
        return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
    }

    std::vector<DraftTree> built(bool with_guide) {
        std::vector<DraftTree> result;
        for (TreeBuilder& builder : builders_) result.push_back(builder.build(with_guide));
        return result;
    }

    // Each request's likely nodes that the drafter has yet to run, by ascending backlog.
    std::vector<Expansion> plan(int id, int pass_index, double min_prob) {
        Learned& drafter = *drafters_.learned[id];
        const bool guided = drafters_.guided && drafter.expands == Learned::Expands::kSubtree;
        const std::vector<DraftTree> guides = guided ? built(true) : std::vector<DraftTree>{};
        std::vector<Expansion> expansions;
        for (TreeBuilder& builder : builders_) {
            if (pass_index && !builder.nodes.root()->has(id)) continue;
            const DraftTree& tree = (guided ? guides : trees)[builder.request.index];
            std::vector<int> likely;
            for (int index = 0; index < tree.size(); ++index) {
                // A head takes one level in each pass, as in EAGLE-2.
                const bool in_reach =
                    drafter.expands != Learned::Expands::kLevel || tree[index].node->depth() == pass_index;
                if (in_reach && (!index || tree[index].path_prob >= min_prob)) likely.push_back(index);
            }
            Expansion one{&builder, {}};
            for (const int index : builder.expandable(id, tree, likely)) {
                if (one.rows == limits_.nodes_per_pass) break;
                one.nodes.push_back(tree[index].node), one.mass += tree[index].path_prob, ++one.rows;
            }
            if (one.nodes.empty()) continue;
            const int behind = pass_index ? 0 : drafter.backlog(builder.request.index);
            (behind > kShortBacklog ? one.backlog : one.rows) += behind;
            expansions.push_back(std::move(one));
        }
        std::stable_sort(expansions.begin(), expansions.end(),
                         [](const Expansion& a, const Expansion& b) { return a.backlog < b.backlog; });
        return expansions;
    }

    Expansion plan_fixed(int id, TreeBuilder& builder) {
        const auto [tree, parents] = builder.fill_shape(drafters_.learned[id]->expands == Learned::Expands::kSubtree);
        int spare = kSpareSlots - builder.num_expanded[id];
        std::vector<double> staying(tree.size());  // the probability of staying in the tree once its ancestors have run
        std::vector<int> wanted;
        for (const int index : parents) {
            const int parent = tree[index].parent;
            const bool certain = parent < 0 || (staying[parent] == 1 && tree[parent].node->has(id));
            staying[index] = certain ? 1 : std::min(staying[parent] * tree[index].prob, 0.999);
            if (certain || (staying[index] >= kMinEarlyProb && --spare >= 0)) wanted.push_back(index);
        }
        Expansion one{&builder, {}};
        for (const int index : builder.expandable(id, tree, wanted)) one.nodes.push_back(tree[index].node);
        return one;
    }

    // The estimate of the steps left grows with the answers' length.
    static Totals totals(const std::vector<Expansion>& expansions) {
        Totals sum;
        for (const Expansion& one : expansions) {
            const Request& request = one.builder->request;
            sum.mass += one.mass, sum.rows += one.rows, sum.backlog += one.backlog;
            sum.steps_left +=
                std::min(request.num_left, kTypicalAnswer + request.num_generated) / 2.0 / expansions.size();
        }
        return sum;
    }

    Choice best_sizes(const std::vector<double>& row_costs) const {
        std::vector<std::pair<double, int>> drafts;
        for (std::size_t i = 0; i < trees.size(); ++i) {
            for (int index = 1; index < trees[i].size(); ++index) drafts.push_back({trees[i][index].path_prob, i});
        }
        std::sort(drafts.begin(), drafts.end(), std::greater<>());
        Choice choice{std::vector<int>(trees.size())};
        double tokens = 0;
        for (std::size_t count = 1; count <= drafts.size() && count < row_costs.size(); ++count) {
            tokens += drafts[count - 1].first;
            if (tokens - row_costs[count] > choice.gain) choice.count = count, choice.gain = tokens - row_costs[count];
        }
        for (std::size_t i = 0; i < choice.count; ++i) ++choice.sizes[drafts[i].second];
        return choice;
    }

    void run(int id, const std::vector<Expansion>& expansions) {
        Learned::Work work;
        for (const Expansion& one : expansions) {
            std::vector<Path>& paths = work.emplace_back(one.builder->request.index, std::vector<Path>{}).second;
            for (const Node* node : one.nodes) paths.push_back(node->path);
        }
        std::vector<std::vector<Probs>> probs = drafters_.learned[id]->expand(work, limits_.top_k);
        for (std::size_t i = 0; i < expansions.size(); ++i)
            expansions[i].builder->add_probs(id, expansions[i].nodes, std::move(probs.at(i)));
    }

    const Drafters& drafters_;
    std::vector<TreeBuilder>& builders_;
    const Limits limits_;
};

}  // namespace outrider::drafting
