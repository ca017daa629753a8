# One extension module for each instruction set, all from the same source. Separate modules keep the linker
# from mixing code that needs AVX2 into the portable build.
cmake_minimum_required(VERSION 3.18...3.31)
project(tokenbus_kernels LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

option(TOKENBUS_SANITIZE "Build with AddressSanitizer and UBSan, for `make sanitize`" OFF)
set(SANITIZER_FLAGS -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)

function(add_kernels name)
  nanobind_add_module(_${name} NOMINSIZE NB_DOMAIN tokenbus_${name} module.cpp)
  # With contraction off, the compiler rounds exactly where the source does, in every copy of a template.
  target_compile_options(_${name} PRIVATE -O3 -ffp-contract=off -fno-math-errno -Wall ${ARGN})
  target_compile_definitions(_${name} PRIVATE MODULE_NAME=_${name} INSTRUCTION_SET="isa/${name}.h")
  target_include_directories(_${name} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_link_libraries(_${name} PRIVATE Threads::Threads)
  if(TOKENBUS_SANITIZE)
    target_compile_options(_${name} PRIVATE ${SANITIZER_FLAGS} -Og -g1)  # -g1 is enough for lines in a stack trace
    target_link_options(_${name} PRIVATE ${SANITIZER_FLAGS})
  endif()
  install(TARGETS _${name} LIBRARY DESTINATION tokenbus_worker/backends/cpu)
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma -mf16c
              $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)  # GCC 12 warns of its own intrinsics
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64|ARM64")
  add_kernels(neon)
endif()
