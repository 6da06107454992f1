# A project of its own, because libFuzzer needs Clang. It compiles only the parsers again, and takes whatever
# else they call from the ordinary build in LATHE_BUILD.
cmake_minimum_required(VERSION 3.22)
project(LatheFuzz LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
get_filename_component(root ../.. ABSOLUTE)

# Whole folders, because the libraries hold an object for each folder.
add_executable(fuzz)
set_target_properties(fuzz PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
file(GLOB targets CONFIGURE_DEPENDS *.cpp)
target_sources(fuzz PRIVATE ${targets})
foreach(folder core core/containers formats formats/megatron formats/torch text text/jinja text/jinja/builtins
               text/tokenizer text/tokenizer/sentencepiece text/tokenizer/stages chat data/readers graph models
               checkpoints/gguf checkpoints/gguf/families checkpoints/program train/checkpoint hub/dataset
               text/schema chat/output generate/constraint/grammar)
  file(GLOB sources CONFIGURE_DEPENDS ${root}/src/${folder}/*.cpp)
  list(FILTER sources EXCLUDE REGEX "/version.cpp$")
  string(MAKE_C_IDENTIFIER ${folder} group)
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${group})
  target_sources(fuzz PRIVATE ${sources})
endforeach()
# No parser needs a GPU, so the CUDA backend and its runtime stay out whether the build has them or not.
target_sources(fuzz PRIVATE ${root}/src/backends/cuda/absent.cpp)

target_include_directories(fuzz PRIVATE ${root}/include ${root}/src ${root}/tests)
target_precompile_headers(fuzz PRIVATE <fmt/format.h> <nlohmann/json.hpp>)
# The assertions guard mapped files, where ASan sees nothing.
target_compile_definitions(fuzz PRIVATE _GLIBCXX_ASSERTIONS FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
                           LATHE_TESTS_FOLDER="${root}/tests")
set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
target_compile_options(fuzz PRIVATE ${sanitizers} -gline-tables-only
                       -fsanitize-ignorelist=${CMAKE_CURRENT_SOURCE_DIR}/unchecked.txt
                       -fsanitize-coverage-ignorelist=${CMAKE_CURRENT_SOURCE_DIR}/uncovered.txt)
target_link_options(fuzz PRIVATE ${sanitizers})

file(GLOB libraries ${LATHE_BUILD}/src/*/*.a)
find_package(PkgConfig REQUIRED)
pkg_check_modules(system REQUIRED IMPORTED_TARGET fmt libpcre2-8 libutf8proc libxxhash libzstd nettle yaml-cpp
                  zlib)
find_package(MPI QUIET COMPONENTS CXX)
target_link_libraries(fuzz PRIVATE -Wl,--start-group ${libraries} -Wl,--end-group PkgConfig::system csv
                      sentencepiece ${MPI_CXX_LIBRARIES})
