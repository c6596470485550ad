// The drafting half of the Python module. The drafters package is its only caller.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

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
        .def("guess",
             [](Lookup& self, Sequence& sequence, const Tokens& path, int count) {
                 nb::dict probs;
                 for (const Guess& guess : self.guess(sequence, path, count)) probs[nb::int_(guess.token)] = guess.prob;
                 return probs;
             })
        .def("observe", &observe)
        .def("take_examples", [](Lookup& self) {  // the first call starts the recording
            const auto taken = std::exchange(self.examples, std::make_unique<Lookup::Examples>());
            const Lookup::Examples none, &examples = taken ? *taken : none;
            return std::tuple{bytes_of(examples.features), examples.sizes, examples.chosen};
        });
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
