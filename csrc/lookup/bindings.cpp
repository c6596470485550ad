// The matching drafters' part of the Python module. The drafters package is its only caller.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "../drafting/drafters.h"
#include "classic.h"
#include "lookup.h"

namespace nb = nanobind;

namespace outrider {
namespace {

using namespace lookup;

template <class T, int Dimensions>
using Array = nb::ndarray<const T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;

template <class T>
std::vector<T> copy_of(const Array<T, 1>& array) {
    return {array.data(), array.data() + array.size()};
}

template <class T>
nb::bytes bytes_of(const std::vector<T>& values) {
    return nb::bytes(values.data(), values.size() * sizeof(T));
}

auto columns_of(Tree tree) {
    return std::tuple{std::move(tree.tokens), std::move(tree.parents), std::move(tree.probs)};
}

void observe(Lookup& self, Sequence& sequence, Tokens tokens, std::vector<int> parents, const Tokens& new_tokens,
             Array<float, 2> logits, Array<Token, 2> top, Array<float, 1> normalizers) {
    const std::size_t size = tokens.size();
    if (!size || parents.size() != size || logits.shape(0) != size || top.shape(0) != size ||
        normalizers.size() != size || top.shape(1) > kTop)
        throw std::invalid_argument("the tree and its pass differ in shape");
    const Pass pass{logits.data(), top.data(), normalizers.data(), int(logits.shape(1)), int(top.shape(1))};
    self.observe(sequence, {std::move(tokens), std::move(parents), {}}, pass, new_tokens);
}

struct LookupMatcher : drafting::Matcher {
    LookupMatcher(Lookup& lookup, Sequence& sequence) : lookup(lookup), sequence(sequence) {}

    drafting::Probs after(const Tokens& path, int count) override {
        drafting::Probs probs;
        for (const Guess& guess : lookup.guess(sequence, path, count)) probs.push_back({guess.token, guess.prob});
        return probs;
    }

    Lookup& lookup;
    Sequence& sequence;
};

// Reads the probabilities from a large tree that a drafter has grown alone.
struct TreeMatcher : drafting::Matcher {
    TreeMatcher(Tokens tokens, std::vector<int> parents, std::vector<float> probs)
        : tree{std::move(tokens), std::move(parents), std::move(probs)} {}

    drafting::Probs after(const Tokens& path, int count) override {
        int node = 0;
        for (const Token token : path) {
            if ((node = tree.child(node, token)) < 0) return {};
        }
        drafting::Probs probs;
        for (int child = node + 1; child < tree.size() && int(probs.size()) < count; ++child) {
            if (tree.parents.at(child) == node) probs.push_back({tree.tokens[child], tree.probs.at(child)});
        }
        return probs;
    }

    Tree tree;
};

void bind_prior(nb::module_& module) {
    const auto unlocked = nb::call_guard<nb::gil_scoped_release>();
    nb::class_<Prior>(module, "Prior")
        .def(
            "__init__",
            [](Prior* self, const Array<Token, 1>& tokens, const Array<int, 1>& places, int vocab_size) {
                new (self) Prior(copy_of(tokens), copy_of(places), vocab_size);
            },
            unlocked)
        .def("counts", [](const Prior& self) { return bytes_of(self.counts()); })
        .def_static("sort_places", [](const Array<Token, 1>& tokens) {
            std::vector<int> places;
            {
                nb::gil_scoped_release release;
                places = Prior::sort_places(copy_of(tokens));
            }
            return bytes_of(places);
        });
}

}  // namespace

void bind_lookup(nb::module_& module) {
    bind_prior(module);
    nb::class_<Budget>(module, "Budget").def(nb::init<std::vector<float>, std::vector<std::pair<int, int>>>());
    nb::class_<Sequence>(module, "Sequence")
        .def(nb::init<int, std::uint64_t, std::uint64_t, float, const Tokens&>())
        .def("__len__", &Sequence::size)
        .def("extend", &Sequence::extend);
    nb::class_<Corpus>(module, "Corpus").def(nb::init<int>()).def("__len__", &Corpus::size).def("add", &Corpus::add);
    nb::class_<Lookup>(module, "Lookup")
        .def(nb::init<const Corpus&>(), nb::keep_alive<1, 2>())
        .def("load_scorer",
             [](Lookup& self, Array<float, 1> values) { self.scorer.load(values.data(), values.size()); })
        .def("use_prior", [](Lookup& self, std::shared_ptr<Prior> prior) { self.prior = std::move(prior); })
        .def("propose", [](Lookup& self, Sequence& sequence,
                           const Budget& budget) { return columns_of(self.propose(sequence, budget)); })
        .def("observe", &observe)
        .def("take_examples", [](Lookup& self) {  // the first call starts the recording
            const auto taken = std::exchange(self.examples, std::make_unique<Lookup::Examples>());
            const Lookup::Examples none, &examples = taken ? *taken : none;
            return std::tuple{bytes_of(examples.features), examples.sizes, examples.chosen};
        });
    nb::class_<LookupMatcher, drafting::Matcher>(module, "LookupMatcher")
        .def(nb::init<Lookup&, Sequence&>(), nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>());
    nb::class_<TreeMatcher, drafting::Matcher>(module, "TreeMatcher")
        .def(nb::init<Tokens, std::vector<int>, std::vector<float>>());
    module.def("draft_ngram", [](Sequence& sequence, int shortest, int longest, const Budget& budget) {
        return columns_of(draft_ngram(sequence, shortest, longest, budget));
    });
    module.def("draft_suffix", [](Sequence& sequence, const Corpus& corpus, int longest, const Budget& budget) {
        return columns_of(draft_suffix(sequence, corpus, longest, budget));
    });
    module.def("gumbel_noise", [](std::uint64_t key, int position, const Tokens& tokens) {
        std::vector<double> values;
        for (const Token token : tokens) values.push_back(-std::log(Noise(key, position).exponential(token)));
        return values;
    });
    module.attr("NUM_RECYCLED") = kTop;
    module.attr("SCORER_WIDTHS") = std::tuple{int(kNumFeatures), Scorer::kWide, Scorer::kNarrow};
}

}  // namespace outrider
