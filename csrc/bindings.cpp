// The Python module. Kernels take raw addresses and trust them: ops/cpu.py is their only caller.
#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include "dispatch.h"
#include "team.h"

namespace nb = nanobind;

namespace outrider {

void bind_drafting(nb::module_& module);
void bind_lookup(nb::module_& module);

namespace {

union Word {
    Int integer;
    double real;
};

// An int, a float, None for a null pointer, or a tensor for its address.
Word to_word(nb::handle value) {
    static PyObject* const data_ptr = PyUnicode_InternFromString("data_ptr");
    Word word{0};
    if (PyLong_Check(value.ptr())) word.integer = PyLong_AsUnsignedLongLongMask(value.ptr());
    else if (PyFloat_Check(value.ptr())) word.real = PyFloat_AsDouble(value.ptr());
    else if (!value.is_none()) word.integer = nb::cast<Int>(value.attr(nb::handle(data_ptr))());
    return word;
}

void append_words(const Kernel& kernel, const nb::tuple& arguments, std::vector<Word>& words) {
    if (arguments.size() != kernel.num_words) throw nb::type_error("wrong number of arguments for this kernel");
    for (const nb::handle argument : arguments) words.push_back(to_word(argument));
}

void call(const Kernel& kernel, nb::args arguments) {
    std::vector<Word> words;
    words.reserve(kernel.num_words);
    append_words(kernel, arguments, words);
    nb::gil_scoped_release unlocked;
    kernel.run(words.data());
}

// Calls to make again, with new values for some of their words.
class Tape {
  public:
    // `inputs` gives, for each argument, the input of `play` that replaces it, or -1. `slopes`, unless it is empty,
    // gives what each argument gains for each row that `resize` names.
    void append(const Kernel& kernel, nb::tuple arguments, const std::vector<int>& inputs,
                const std::vector<Int>& slopes) {
        const std::size_t first = words_.size();
        append_words(kernel, arguments, words_);
        calls_.push_back({kernel.run, first});
        for (std::size_t i = 0; i < kernel.num_words; ++i) {
            if (inputs.at(i) >= 0) patches_.push_back({first + i, inputs[i]});
            if (!slopes.empty() && slopes.at(i)) slopes_.push_back({first + i, slopes[i]});
        }
    }

    void resize(Int num_rows) {
        if (num_rows == num_rows_) return;
        for (const auto [word, slope] : slopes_) words_[word].integer += slope * (num_rows - num_rows_);
        num_rows_ = num_rows;
    }

    void play(nb::args inputs) {
        std::vector<Word> given;
        for (const nb::handle input : inputs) given.push_back(to_word(input));
        for (const auto [word, input] : patches_) words_[word] = given.at(input);
        nb::gil_scoped_release unlocked;
        with_team(0, run_calls, this);
    }

  private:
    static void run_calls(const void* self) {
        const Tape& tape = *static_cast<const Tape*>(self);
        for (const Call& call : tape.calls_) call.run(&tape.words_[call.first_word]);
    }

    struct Call {
        void (*run)(const void* words);
        std::size_t first_word;
    };
    struct Change {
        std::size_t word;
        Int value;
    };
    std::vector<Call> calls_;
    std::vector<Word> words_;
    std::vector<Change> patches_, slopes_;
    Int num_rows_ = 0;
};

nb::dict kernel_sets() {
    nb::dict sets;
    for (const auto& [name, set] : supported_sets()) {
        nb::dict kernels;
        for (std::size_t i = 0; i < set->size; ++i)
            kernels[set->kernels[i].name] = nb::cast(set->kernels + i, nb::rv_policy::reference);
        sets[name.c_str()] = kernels;
    }
    return sets;
}

}  // namespace
}  // namespace outrider

NB_MODULE(_native, module) {
    nb::set_leak_warnings(false);  // daemon threads may still hold objects at exit
    nb::class_<outrider::Kernel>(module, "Kernel").def("__call__", &outrider::call);
    nb::class_<outrider::Tape>(module, "Tape")
        .def(nb::init<>())
        .def("append", &outrider::Tape::append)
        .def("resize", &outrider::Tape::resize)
        .def("play", &outrider::Tape::play);
    module.def("kernel_sets", &outrider::kernel_sets);
    module.def("num_regions", &outrider::num_regions);
    outrider::bind_drafting(module);
    outrider::bind_lookup(module);
}
