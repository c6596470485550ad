// The tree grower's part of the Python module. drafters/grower.py is its only caller.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <deque>
#include <unordered_map>

#include "passes.h"

namespace nb = nanobind;

namespace outrider {
namespace {

using namespace drafting;

Probs probs_of(nb::handle dict) {
    Probs probs;
    for (const auto [token, prob] : nb::cast<nb::dict>(dict)) {
        // A comparison with NaN is false. One would break the order that sorting and the heap rely on.
        if (const double value = nb::cast<double>(prob); value >= 0 && value < 4)
            probs.push_back({nb::cast<Token>(token), value});
    }
    return probs;
}

nb::tuple tuple_of(const Path& path) { return nb::tuple(nb::cast(path)); }

struct PythonGrammar : Grammar {
    explicit PythonGrammar(nb::object cursor) : cursor(std::move(cursor)) {}

    std::optional<Token> forced(const Path& path) override {
        return nb::cast<std::optional<Token>>(cursor.attr("forced")(path));
    }
    bool goes_on(const Path& path) override { return bool(nb::bool_(cursor.attr("goes_on")(path))); }
    Tokens allowed(const Path& path, const Tokens& tokens) override {
        return nb::cast<Tokens>(cursor.attr("allowed")(path, tokens));
    }
    Probs hint(const Path& path) override { return probs_of(cursor.attr("hint")(path)); }

    nb::object cursor;
};

struct PythonLearned : Learned {
    PythonLearned(nb::handle drafter, nb::list requests) : drafter(drafter), requests(requests) {
        const nb::object kind = drafter.attr("expands");
        expands = kind.equal(nb::str("level"))   ? Expands::kLevel
                  : kind.equal(nb::str("block")) ? Expands::kBlock
                                                 : Expands::kSubtree;
        infers_nodes = nb::cast<bool>(drafter.attr("infers_nodes"));
    }

    int max_nodes(int request) override { return nb::cast<int>(drafter.attr("max_nodes")(requests[request])); }
    int backlog(int request) override { return nb::cast<int>(drafter.attr("backlog")(requests[request])); }
    void catch_up(int request) override { drafter.attr("catch_up")(requests[request]); }

    std::vector<std::vector<Probs>> expand(const Work& work, int count) override {
        nb::list items;
        for (const auto& [request, paths] : work) {
            nb::list tuples;
            for (const Path& path : paths) tuples.append(tuple_of(path));
            items.append(nb::make_tuple(requests[request], tuples));
        }
        std::vector<std::vector<Probs>> results;
        const nb::object found = drafter.attr("expand")(items, count);
        for (const nb::handle own : found) {
            results.emplace_back();
            for (const nb::handle probs : own) results.back().push_back(probs_of(probs));
        }
        return results;
    }

    std::optional<Probs> without_pass(int request, const Path& path, int count) override {
        const nb::object probs = drafter.attr("without_pass")(requests[request], tuple_of(path), count);
        return probs.is_none() ? std::nullopt : std::optional(probs_of(probs));
    }

    nb::handle drafter;
    nb::list requests;
};

// It holds no Python object between calls, so it cannot be part of a reference cycle.
class Grower {
  public:
    using Columns = std::tuple<Tokens, std::vector<int>, std::vector<double>>;

    Grower(bool calibrated, bool guided, int top_k, int nodes_per_pass, int max_passes)
        : calibrated_(calibrated), guided_(guided), limits_{top_k, nodes_per_pass, max_passes} {}
    Grower(const Grower&) = delete;

    // `matchers` and `cursors` have an entry for each request, and `controllers` one for each learned drafter.
    std::pair<std::vector<Columns>, double> grow(nb::list views, const std::vector<std::vector<Matcher*>>& matchers,
                                                 nb::list cursors, nb::list learned,
                                                 const std::vector<DepthController*>& controllers,
                                                 std::vector<double> min_probs,
                                                 std::optional<std::vector<std::pair<int, int>>> shape, bool chains,
                                                 const std::optional<std::vector<double>>& row_costs) {
        const Budget budget{std::move(min_probs), std::move(shape), chains};
        Limits limits = limits_;
        if (budget.shape) {
            for (const auto& node : *budget.shape) limits.top_k = std::max(limits.top_k, node.second + 1);
        }
        Drafters drafters{{}, calibrated_, guided_};
        std::deque<PythonLearned> networks;
        for (const nb::handle drafter : learned) drafters.learned.push_back(&networks.emplace_back(drafter, views));

        std::deque<PythonGrammar> grammars;
        std::deque<Request> requests;
        std::vector<TreeBuilder> builders;
        builders.reserve(views.size());
        for (int i = 0; i < int(views.size()); ++i) {
            const nb::object view = views[i], tokens = view.attr("tokens"), cursor = cursors[i];
            const int length = nb::len(tokens);
            Grammar* grammar = cursor.is_none() ? nullptr : &grammars.emplace_back(cursor);
            requests.push_back({i, nb::cast<Token>(tokens[length - 1]),
                                length - nb::cast<int>(view.attr("num_prompt_tokens")),
                                nb::cast<int>(view.attr("max_length")) - length, matchers.at(i), grammar});
            builders.emplace_back(drafters, requests.back(), budget, grammar ? grammar_mixer_ : mixer_, limits.top_k);
        }

        Passes passes(drafters, builders, limits);
        if (budget.shape) passes.expand_fixed_shape();
        passes.build_trees();
        for (std::size_t id = 0; row_costs && id < networks.size(); ++id)
            passes.expand_adaptively(id, *controllers.at(id), *row_costs);

        std::vector<Columns> trees;
        for (const Request& request : requests) {
            auto& [tokens, parents, probs] = trees.emplace_back();
            for (const DraftTree::Entry& entry : passes.trees[request.index].entries) {
                tokens.push_back(entry.parent < 0 ? request.last_token : entry.node->path.back());
                parents.push_back(entry.parent);
                probs.push_back(entry.prob);
            }
            const auto id = nb::cast<std::int64_t>(views[request.index].attr("id"));
            drafted_.insert_or_assign(id, std::move(builders[request.index].nodes));
        }
        return {std::move(trees), passes.seconds};
    }

    // Learns from a request's new tokens. For each drafter that ran at the root, gives its id and whether its first
    // choice was right.
    std::vector<std::pair<int, bool>> observe(std::int64_t request_id, const Tokens& tokens) {
        std::vector<std::pair<int, bool>> hits;
        const auto entry = drafted_.extract(request_id);
        if (!entry || tokens.empty()) return hits;
        entry.mapped().learn(tokens);
        for (const auto& [id, probs] : entry.mapped().root()->probs)
            hits.push_back({id, !probs.empty() && probs[0].token == tokens[0]});
        return hits;
    }

  private:
    const bool calibrated_, guided_;
    const Limits limits_;
    Mixer mixer_, grammar_mixer_;                        // A grammar changes each drafter's accuracy.
    std::unordered_map<std::int64_t, NodeSet> drafted_;  // by request id, from `grow` until `observe`
};

}  // namespace

void bind_drafting(nb::module_& module) {
    nb::class_<Matcher>(module, "Matcher");
    nb::class_<DepthController>(module, "DepthController")
        .def(nb::init<double>())
        .def_prop_ro("is_useful", &DepthController::is_useful)
        .def_prop_ro("may_run", &DepthController::may_run)
        .def("measured_costs", &DepthController::measured_costs)
        .def("restore_costs", &DepthController::restore_costs)
        .def("start_step", &DepthController::start_step)
        .def("allows", &DepthController::allows)
        .def("record_pass", &DepthController::record_pass)
        .def("record_backlog", &DepthController::record_backlog);
    nb::class_<Grower>(module, "Grower")
        .def(nb::init<bool, bool, int, int, int>())
        .def("grow", &Grower::grow, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
             nb::arg(), nb::arg().none())
        .def("observe", &Grower::observe);
    module.def("smooth_seconds", &smooth_seconds);
    module.attr("SPARE_SLOTS") = kSpareSlots;
    module.attr("SHORT_BACKLOG") = kShortBacklog;
}

}  // namespace outrider
