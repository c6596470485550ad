cmake_minimum_required(VERSION 3.18...3.30)
project(outrider LANGUAGES NONE)

set(OUTRIDER_KERNEL_SETS "" CACHE STRING "The kernel sets to build besides portable, such as avx2; empty for all")
option(OUTRIDER_SANITIZE "Build with AddressSanitizer and UBSan, for tests/test_sanitizers.py" OFF)

if(WIN32 OR CYGWIN OR MSYS)
  message(FATAL_ERROR "Outrider runs on Linux and macOS, and cannot be built with MSVC, MinGW or Cygwin. "
                      "On Windows, install it under WSL.")
endif()

if(NOT DEFINED CMAKE_CXX_COMPILER)
  include(CheckLanguage)
  check_language(CXX)
  set(compiler "${CMAKE_CXX_COMPILER}")
  # The check's answer would lose the arguments of a CXX such as "ccache g++".
  unset(CMAKE_CXX_COMPILER)
  unset(CMAKE_CXX_COMPILER CACHE)
  if(NOT compiler)
    message(FATAL_ERROR "Outrider needs a C++ compiler (GCC or Clang), and found none that works. "
                        "Install one, then try again:\n"
                        "  Debian, Ubuntu: sudo apt install g++\n"
                        "  Fedora, RHEL:   sudo dnf install gcc-c++\n"
                        "  macOS:          xcode-select --install\n"
                        "If you have one, name it in the environment, as in CXX=clang++.")
  endif()
endif()
enable_language(CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

include(CheckCXXCompilerFlag)
find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  message(FATAL_ERROR "Outrider needs the headers of Python 3.11 or later. Install them, then try again:\n"
                      "  Debian, Ubuntu: sudo apt install python3-dev\n"
                      "  Fedora, RHEL:   sudo dnf install python3-devel")
endif()
find_package(nanobind CONFIG REQUIRED)

if(OUTRIDER_SANITIZE)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  # Unrolled and instrumented, the kernels would take minutes to compile.
  set(checks -Og -g1 ${sanitizers} -D_GLIBCXX_ASSERTIONS)
  set(scratch tests/emulation/scratch.cpp)
else()
  set(scratch csrc/scratch.cpp)
endif()

nanobind_add_module(_native NOMINSIZE csrc/bindings.cpp csrc/dispatch.cpp csrc/team.cpp ${scratch}
                    csrc/drafting/bindings.cpp csrc/lookup/bindings.cpp)
target_compile_options(_native PRIVATE -fno-math-errno ${checks})
target_link_options(_native PRIVATE ${sanitizers})

# Torch is imported first, so the loader gives this module torch's OpenMP runtime, and both use one pool of threads.
# On Linux that is GCC's, whatever the compiler. On macOS the symbols are left for the libomp in torch's wheel to fill.
if(APPLE)
  target_link_options(_native PRIVATE -undefined dynamic_lookup)
else()
  target_link_libraries(_native PRIVATE gomp)
endif()

# One copy of the kernels for each instruction set that the compiler knows. The processor picks at run time.
function(add_kernel_set name)
  string(REPLACE "_" "-" public_name ${name})
  if(OUTRIDER_KERNEL_SETS AND NOT name STREQUAL "portable" AND NOT public_name IN_LIST OUTRIDER_KERNEL_SETS)
    return()
  endif()
  string(JOIN " " flags ${ARGN})
  check_cxx_compiler_flag("${flags}" compiles_${name})
  if(NOT compiles_${name})
    return()
  endif()
  add_library(kernels_${name} OBJECT csrc/kernel_set.cpp)
  # A multiply and add that the compiler fused in one tile shape and not in another would break row invariance.
  target_compile_options(kernels_${name} PRIVATE ${ARGN} -O2 -ftree-vectorize -ffp-contract=off -fno-math-errno
                                                 -fno-strict-aliasing ${checks})
  target_compile_definitions(kernels_${name} PRIVATE OUTRIDER_ISA_HEADER="isa/${name}.h" OUTRIDER_SET=set_${name})
  target_link_libraries(_native PRIVATE kernels_${name})
  target_compile_definitions(_native PRIVATE OUTRIDER_HAS_${name})
endfunction()

list(TRANSFORM OUTRIDER_KERNEL_SETS REPLACE avx512-bf16 avx512-vnni)
add_kernel_set(portable -Wall)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2 -mavx2 -mfma -mf16c -mtune=skylake)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512vl -mavx512dq)
  add_kernel_set(avx2 ${avx2})
  add_kernel_set(avx_vnni ${avx2} -mavxvnni)
  add_kernel_set(avx512_bw ${avx512})
  add_kernel_set(avx512_vnni ${avx512} -mavx512vnni)
  # The BF16 set shares all but one matmul with the VNNI set, so one build gives both.
  check_cxx_compiler_flag(-mavx512bf16 knows_bf16)
  if(TARGET kernels_avx512_vnni AND knows_bf16)
    target_compile_definitions(kernels_avx512_vnni PRIVATE OUTRIDER_PAIRS_SET=set_avx512_bf16)
    target_compile_definitions(_native PRIVATE OUTRIDER_HAS_avx512_bf16)
  endif()
  add_kernel_set(amx ${avx512} -mavx512vnni -mamx-tile -mamx-int8 -mamx-bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernel_set(neon -march=armv8.2-a+dotprod)
endif()
foreach(public_name IN LISTS OUTRIDER_KERNEL_SETS)
  string(REPLACE "-" "_" name ${public_name})
  if(NOT TARGET kernels_${name})
    message(FATAL_ERROR "OUTRIDER_KERNEL_SETS names ${public_name}, which this compiler cannot build. The sets are "
                        "portable; avx2, avx-vnni, avx512-bw, avx512-vnni, avx512-bf16 and amx on x86-64; and neon "
                        "on Arm.")
  endif()
endforeach()

install(TARGETS _native LIBRARY DESTINATION outrider)
