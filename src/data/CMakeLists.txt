find_library(CSV_LIBRARY csv REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS */*.cpp)
add_library(lathe_data STATIC)
lathe_add_sources(lathe_data ${sources})
target_link_libraries(lathe_data PUBLIC lathe_chat lathe_hub ${CSV_LIBRARY})
lathe_tests(data lathe_data)

if(NOT TARGET lathe_apache_arrow)
  file(REMOVE ${PROJECT_BINARY_DIR}/lib/liblathe_arrow.so)  # from before the option was turned off
  return()
endif()

# Arrow's libraries are several times the size of the program, so what uses them is a module, which
# column_stream.cpp loads from lib/.
file(GLOB sources CONFIGURE_DEPENDS readers/arrow/*.cpp)
add_library(lathe_arrow MODULE)
lathe_add_sources(lathe_arrow ${sources})
target_include_directories(lathe_arrow PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_options(lathe_arrow PRIVATE $<$<CONFIG:Release>:-O1>)
target_link_libraries(lathe_arrow PRIVATE lathe_apache_arrow fmt::fmt)
set_target_properties(lathe_arrow PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib
                      INSTALL_RPATH $ORIGIN BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH_USE_LINK_PATH ON)
add_dependencies(lathe_data lathe_arrow)
lathe_probe(text_probe text/probe lathe_data)
if(NOT arrow_libraries AND NOT LATHE_SANITIZE)
  target_compile_definitions(lathe_data PRIVATE LATHE_SYSTEM_ARROW)
endif()
