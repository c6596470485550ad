// The Python module. Kernels take raw addresses and trust them: ops/cpu.py is their only caller.
#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include "dispatch.h"

namespace nb = nanobind;

namespace outrider {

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

struct Call {
    Call(const Kernel& kernel, const nb::tuple& arguments) : run(kernel.run) {
        if (arguments.size() != kernel.num_words) throw nb::type_error("wrong number of arguments for this kernel");
        for (std::size_t i = 0; i < kernel.num_words; ++i) words[i] = to_word(arguments[i]);
    }

    void (*run)(const void* words);
    Word words[32];
};

void call(const Kernel& kernel, nb::args arguments) {
    const Call call(kernel, arguments);
    nb::gil_scoped_release unlocked;
    call.run(call.words);
}

// Calls to make again, with new values for some of their words.
class Tape {
  public:
    // `inputs` gives, for each argument, the input of `play` that replaces it, or -1.
    void append(const Kernel& kernel, nb::tuple arguments, const std::vector<int>& inputs) {
        calls_.emplace_back(kernel, arguments);
        for (std::size_t word = 0; word < kernel.num_words; ++word) {
            if (inputs.at(word) >= 0) patches_.push_back({calls_.size() - 1, word, std::size_t(inputs[word])});
        }
    }

    void play(nb::args inputs) {
        std::vector<Word> words;
        for (const nb::handle input : inputs) words.push_back(to_word(input));
        for (const Patch& patch : patches_) calls_[patch.call].words[patch.word] = words.at(patch.input);
        nb::gil_scoped_release unlocked;
        for (const Call& call : calls_) call.run(call.words);
    }

  private:
    struct Patch {
        std::size_t call, word, input;
    };
    std::vector<Call> calls_;
    std::vector<Patch> patches_;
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
        .def("play", &outrider::Tape::play);
    module.def("kernel_sets", &outrider::kernel_sets);
#ifdef _OPENMP
    module.attr("THREADED") = true;
#else
    module.attr("THREADED") = false;
#endif
    outrider::bind_lookup(module);
}
