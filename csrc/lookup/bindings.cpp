#include <nanobind/nanobind.h>
namespace outrider { void bind_lookup(nanobind::module_&) {} }
