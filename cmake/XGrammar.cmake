# Makes the target lathe_xgrammar if it can. No system has a package of XGrammar and its wheel has no headers, so it
# is built from its source archive.
include(${CMAKE_CURRENT_LIST_DIR}/Wheels.cmake)

option(LATHE_XGRAMMAR "Constrain samples by schemas and regular expressions, if XGrammar can be fetched" ON)
set(without_xgrammar "Building without XGrammar, so JSON schemas, regular expressions and choices are refused")
set(xgrammar_version 0.2.9)
set(xgrammar_sha256 87b466bca2475e29bb0323abc62c6c33cbcbcff47e5fb800a3e2099ac9620b90)
set(xgrammar_folder ${PROJECT_BINARY_DIR}/xgrammar-${xgrammar_version})

# lathe_install_xgrammar_licences(FOLDER) installs the notices of what is linked in. picojson's is atop its header.
function(lathe_install_xgrammar_licences folder)
  if(TARGET lathe_xgrammar)
    install(FILES ${xgrammar_folder}/LICENSE ${xgrammar_folder}/NOTICE DESTINATION ${folder})
    install(FILES ${xgrammar_folder}/picojson-LICENSE DESTINATION ${folder})
  endif()
endfunction()

if(NOT LATHE_XGRAMMAR)
  message(STATUS "${without_xgrammar}: LATHE_XGRAMMAR is off.")
  return()
endif()

if(NOT EXISTS ${xgrammar_folder}/NOTICE)
  lathe_fetch_sources(${xgrammar_folder} xgrammar ${xgrammar_version} ${xgrammar_sha256})
endif()
if(NOT EXISTS ${xgrammar_folder}/NOTICE)
  message(STATUS "${without_xgrammar}: install pip and go online, or unpack the source archive of the Python "
                 "package xgrammar ${xgrammar_version} in ${PROJECT_BINARY_DIR}.")
  return()
endif()
file(READ ${xgrammar_folder}/3rdparty/picojson/picojson.h header LIMIT 2000)
string(REGEX MATCH "^.*SUCH DAMAGE.\n \\*/\n" notice "${header}")
file(WRITE ${xgrammar_folder}/picojson-LICENSE "${notice}")

# Two units. What reads a schema runs once for it; what matches tokens runs at every step, and gets more optimisation.
file(GLOB readers ${xgrammar_folder}/cpp/*.cc ${xgrammar_folder}/cpp/converter_ext/*.cc)
set(matchers compiled_grammar earley_parser grammar_compiler grammar_matcher tokenizer_info support/logging
             support/recursion_guard converter_ext/minimax_m3)  # the last shares a private name with a reader
list(TRANSFORM matchers REPLACE ".+" "${xgrammar_folder}/cpp/\\0.cc")
list(REMOVE_ITEM readers ${matchers})
foreach(unit readers matchers)
  add_library(lathe_xgrammar_${unit} OBJECT EXCLUDE_FROM_ALL ${${unit}})
  target_include_directories(lathe_xgrammar_${unit} SYSTEM PRIVATE ${xgrammar_folder}/include
                             ${xgrammar_folder}/3rdparty/picojson ${xgrammar_folder}/3rdparty/dlpack/include)
  target_compile_definitions(lathe_xgrammar_${unit} PRIVATE XGRAMMAR_ENABLE_CPPTRACE=0
                             XGRAMMAR_ENABLE_INTERNAL_CHECK=0 NDEBUG)
  # This replaces the project's warnings and sanitizers, which are for its own code.
  set_target_properties(lathe_xgrammar_${unit} PROPERTIES COMPILE_OPTIONS "-w;-g0" CXX_STANDARD 17
                        UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 EXPORT_COMPILE_COMMANDS OFF)
endforeach()
target_compile_options(lathe_xgrammar_readers PRIVATE -O1)
target_compile_options(lathe_xgrammar_matchers PRIVATE -O2)

add_library(lathe_xgrammar STATIC EXCLUDE_FROM_ALL
            $<TARGET_OBJECTS:lathe_xgrammar_readers> $<TARGET_OBJECTS:lathe_xgrammar_matchers>)
# Among Lathe's own libraries, where the fuzzers' build looks.
set_target_properties(lathe_xgrammar PROPERTIES ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/src/xgrammar)
target_link_libraries(lathe_xgrammar PUBLIC Threads::Threads)
