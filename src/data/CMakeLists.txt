# Apart from the rest, so that what only runs batches, like the sanitized suite, builds no readers or tokenizers.
add_library(lathe_packing STATIC packing.cpp)
target_link_libraries(lathe_packing PUBLIC lathe_core)

find_library(CSV_LIBRARY csv REQUIRED)
lathe_module(data lathe_packing lathe_formats lathe_text ${CSV_LIBRARY})
get_target_property(sources lathe_data SOURCES)
list(FILTER sources EXCLUDE REGEX "/packing.cpp$")
set_target_properties(lathe_data PROPERTIES SOURCES "${sources}")
lathe_tests(data lathe_data)
