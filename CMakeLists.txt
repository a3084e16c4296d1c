cmake_minimum_required(VERSION 3.26)
project(ssdtable LANGUAGES CXX)

option(SSDTABLE_CUDA "Build the CUDA kernels, if nvcc is found" ON)
option(SSDTABLE_EMULATOR "Also build them for an emulator, for tests; this needs GCC" OFF)
option(SSDTABLE_STRICT "Fail on a warning, or on a compiler that needs over 2 GiB" OFF)
set(SSDTABLE_SANITIZE "" CACHE STRING "Sanitizers to build with, as for -fsanitize=")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

include(cmake/jobs.cmake)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

add_library(settings INTERFACE)
target_include_directories(settings INTERFACE csrc)
target_link_libraries(settings INTERFACE Threads::Threads)
# Fused multiply-add would change results between instruction sets. The other two
# flags change no result; they let loops with a square root or a select vectorise.
target_compile_options(settings INTERFACE
  -ffp-contract=off -fno-math-errno -fno-trapping-math
  -Wall -Wextra -Wshadow -Werror=switch $<$<BOOL:${SSDTABLE_STRICT}>:-Werror>)

if(SSDTABLE_SANITIZE)
  # RocksDB's classes may have no type information for the vptr check.
  set(sanitize -fsanitize=${SSDTABLE_SANITIZE} -fno-sanitize=vptr -fno-sanitize-recover=all)
  target_compile_options(settings INTERFACE ${sanitize} -O1 -g1 -fno-omit-frame-pointer)
  target_link_options(settings INTERFACE ${sanitize})
endif()

# _core: everything that needs no RocksDB.
nanobind_add_module(_core NB_SUPPRESS_WARNINGS NOMINSIZE
  csrc/bindings/cache.cc
  csrc/bindings/core.cc
  csrc/bindings/formats.cc
  csrc/bindings/kernels.cc
  csrc/bindings/store.cc
  csrc/cache/directory.cc
  csrc/cache/ledger.cc
  csrc/common/switches.cc
  csrc/common/thread_pool.cc
  csrc/formats/word2vec.cc
  csrc/kernels/cpu/dispatch.cc
  csrc/kernels/distinct.cc
  csrc/kernels/lookup.cc
  csrc/store/codec.cc
  csrc/store/file_rows.cc
  csrc/store/init.cc
  csrc/store/io/descriptors.cc
  csrc/store/io/disk.cc
  csrc/store/io/fork_gate.cc
  csrc/store/keys.cc
  csrc/store/string_hash.cc)
target_link_libraries(_core PRIVATE settings)
install(TARGETS _core LIBRARY DESTINATION ssdtable)

# The CPU kernels are one source, compiled once per instruction set.
function(add_cpu_kernels name)
  add_library(cpu_${name} OBJECT csrc/kernels/cpu/instruction_set.cc)
  target_link_libraries(cpu_${name} PRIVATE settings)
  target_compile_definitions(cpu_${name} PRIVATE SSDTABLE_KERNELS=${name}_kernels)
  target_compile_options(cpu_${name} PRIVATE ${ARGN})
  target_link_libraries(_core PRIVATE cpu_${name})
endfunction()
add_cpu_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_kernels(avx2 -mavx2 -mf16c)
  add_cpu_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mf16c)
endif()

# _rocksdb: the native engine. Without it the package runs on rocksdict.
find_path(ROCKSDB_INCLUDE_DIR rocksdb/db.h)
find_library(ROCKSDB_LIBRARY rocksdb)
find_path(XXHASH_INCLUDE_DIR xxhash.h)
find_library(XXHASH_LIBRARY xxhash)
if(ROCKSDB_INCLUDE_DIR AND ROCKSDB_LIBRARY AND XXHASH_INCLUDE_DIR AND XXHASH_LIBRARY)
  nanobind_add_module(_rocksdb NB_SUPPRESS_WARNINGS NOMINSIZE
    csrc/bindings/rocksdb.cc
    csrc/common/thread_pool.cc
    csrc/store/engine.cc
    csrc/store/graded_filters.cc
    csrc/store/io/descriptors.cc
    csrc/store/io/disk.cc
    csrc/store/io/file_system.cc
    csrc/store/io/fork_gate.cc
    csrc/store/keys.cc
    csrc/store/pending_rows.cc
    csrc/store/reader/contents.cc
    csrc/store/reader/lookup.cc
    csrc/store/reader/reader.cc
    csrc/store/reader/residency.cc
    csrc/store/sst/block_index.cc
    csrc/store/sst/blocks.cc
    csrc/store/sst/builder.cc
    csrc/store/sst/filter.cc
    csrc/store/sst/outline.cc
    csrc/store/sst_writer.cc)
  # These derive from RocksDB's classes, whose type information some builds leave out.
  set_source_files_properties(csrc/store/graded_filters.cc csrc/store/io/file_system.cc
    PROPERTIES COMPILE_OPTIONS -fno-rtti)
  target_include_directories(_rocksdb SYSTEM PRIVATE ${ROCKSDB_INCLUDE_DIR} ${XXHASH_INCLUDE_DIR})
  target_link_libraries(_rocksdb PRIVATE settings ${ROCKSDB_LIBRARY} ${XXHASH_LIBRARY})
  set_target_properties(_rocksdb PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS _rocksdb LIBRARY DESTINATION ssdtable)
else()
  message(WARNING "RocksDB's or xxHash's headers were not found: building without the native engine")
endif()

include(cmake/cuda.cmake)
if(SSDTABLE_EMULATOR)
  include(cmake/emulator.cmake)
endif()
