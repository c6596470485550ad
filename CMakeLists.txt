cmake_minimum_required(VERSION 3.18...3.30)
project(outrider LANGUAGES CXX)

if(MSVC)
  message(FATAL_ERROR "Outrider's kernels need GCC or Clang. On Windows, install it under WSL.")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

include(CheckCXXCompilerFlag)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
# Torch is imported first, so the loader gives this module torch's OpenMP runtime, and both use one pool of threads.
# On macOS it would load a second runtime, which aborts the process, so there the symbols are left for torch's to fill.
find_package(OpenMP COMPONENTS CXX)

file(GLOB lookup_sources CONFIGURE_DEPENDS csrc/lookup/*.cpp)
nanobind_add_module(_native NOMINSIZE csrc/bindings.cpp csrc/dispatch.cpp csrc/scratch.cpp ${lookup_sources})
target_compile_options(_native PRIVATE -fno-math-errno)

function(use_openmp target)
  if(OpenMP_CXX_FOUND AND APPLE)
    separate_arguments(flags UNIX_COMMAND "${OpenMP_CXX_FLAGS}")
    target_compile_options(${target} PRIVATE ${flags})
    target_include_directories(${target} PRIVATE ${OpenMP_CXX_INCLUDE_DIRS})
  elseif(OpenMP_CXX_FOUND)
    target_link_libraries(${target} PRIVATE OpenMP::OpenMP_CXX)
  endif()
endfunction()
use_openmp(_native)
if(APPLE)
  target_link_options(_native PRIVATE -undefined dynamic_lookup)
endif()

# One copy of the kernels for each instruction set that the compiler knows. The processor picks at run time.
function(add_kernel_set name)
  string(JOIN " " flags ${ARGN})
  check_cxx_compiler_flag("${flags}" compiles_${name})
  if(NOT compiles_${name})
    return()
  endif()
  add_library(kernels_${name} OBJECT csrc/kernel_set.cpp)
  # A multiply and add that the compiler fused in one tile shape and not in another would break row invariance.
  target_compile_options(kernels_${name} PRIVATE ${ARGN} -O2 -ftree-vectorize -ffp-contract=off -fno-math-errno
                                                 -fno-strict-aliasing)
  target_compile_definitions(kernels_${name} PRIVATE OUTRIDER_ISA_HEADER="isa/${name}.h" OUTRIDER_SET=set_${name})
  use_openmp(kernels_${name})
  target_link_libraries(_native PRIVATE kernels_${name})
  target_compile_definitions(_native PRIVATE OUTRIDER_HAS_${name})
endfunction()

add_kernel_set(portable -Wall)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2 -mavx2 -mfma -mf16c -mtune=skylake)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512vl -mavx512dq)
  add_kernel_set(avx2 ${avx2})
  add_kernel_set(avx512_bw ${avx512})
  add_kernel_set(avx512_vnni ${avx512} -mavx512vnni)
  add_kernel_set(amx ${avx512} -mavx512vnni -mamx-tile -mamx-int8 -mamx-bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernel_set(neon -march=armv8.2-a+dotprod)
endif()

install(TARGETS _native LIBRARY DESTINATION outrider)
