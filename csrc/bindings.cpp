// The Python module. Kernels take raw addresses and trust them: ops/cpu.py is their only caller.
#include <nanobind/nanobind.h>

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

void call(const Kernel& kernel, nb::args arguments) {
    if (arguments.size() != kernel.num_words) throw nb::type_error("wrong number of arguments for this kernel");
    Word words[32];
    for (std::size_t i = 0; i < kernel.num_words; ++i) words[i] = to_word(arguments[i]);
    nb::gil_scoped_release unlocked;
    kernel.run(words);
}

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
    module.def("kernel_sets", &outrider::kernel_sets);
#ifdef _OPENMP
    module.attr("THREADED") = true;
#else
    module.attr("THREADED") = false;
#endif
    outrider::bind_lookup(module);
}
