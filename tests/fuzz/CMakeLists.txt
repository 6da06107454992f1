# A project of its own, because libFuzzer needs Clang. It compiles only the parsers again, and takes whatever
# else they call from the ordinary build in LATHE_BUILD.
cmake_minimum_required(VERSION 3.22)
project(LatheFuzz LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
get_filename_component(root ../.. ABSOLUTE)

file(GLOB sources CONFIGURE_DEPENDS *.cpp ${root}/src/text/*.cpp ${root}/src/text/jinja/*.cpp)
foreach(name core/json data/cells data/literal data/records data/table data/text_file
        formats/corpus_file formats/pickle formats/repository_files formats/safetensors
        formats/stored_tensor formats/tensor_views formats/torch_file formats/zip_directory graph/builder
        models/config models/listing_reader models/program_file train/checkpoint_manifest
        train/checkpoint_shards)
  list(APPEND sources ${root}/src/${name}.cpp)
endforeach()

add_executable(fuzz ${sources})
target_include_directories(fuzz PRIVATE ${root}/include ${root}/src ${root}/tests)
target_precompile_headers(fuzz PRIVATE <fmt/core.h> <nlohmann/json.hpp>)
# The assertions guard mapped files, where ASan sees nothing.
target_compile_definitions(fuzz PRIVATE _GLIBCXX_ASSERTIONS FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
                           LATHE_TESTS_FOLDER="${root}/tests")
set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
target_compile_options(fuzz PRIVATE ${sanitizers} -gline-tables-only
                       -fsanitize-ignorelist=${CMAKE_CURRENT_SOURCE_DIR}/unchecked.txt
                       -fsanitize-coverage-ignorelist=${CMAKE_CURRENT_SOURCE_DIR}/uncovered.txt)
target_link_options(fuzz PRIVATE ${sanitizers})

foreach(folder train models runtime graph backends ops dist data text formats core)
  file(GLOB built ${LATHE_BUILD}/src/${folder}/*.a)
  list(APPEND libraries ${built})
endforeach()
find_package(PkgConfig REQUIRED)
pkg_check_modules(system REQUIRED IMPORTED_TARGET fmt libpcre2-8 libutf8proc libxxhash libzstd nettle sentencepiece
                  yaml-cpp zlib)
find_package(MPI QUIET COMPONENTS CXX)
target_link_libraries(fuzz PRIVATE -Wl,--start-group ${libraries} -Wl,--end-group PkgConfig::system csv
                      ${MPI_CXX_LIBRARIES})
