# Finds Apache Arrow, and makes the target lathe_apache_arrow if it can. Few systems have a package of it, so
# elsewhere its C++ libraries come out of Apache's Python wheel. They need no Python.
include(${CMAKE_CURRENT_LIST_DIR}/Wheels.cmake)

option(LATHE_ARROW "Read Parquet and Arrow files, if Apache Arrow is found or can be fetched" ON)
set(without_arrow "Building without Apache Arrow, so Parquet and Arrow files are refused")

# lathe_install_arrow(FOLDER LICENCE_FOLDER) installs the module that reads Parquet, with any fetched libraries.
function(lathe_install_arrow folder licence_folder)
  if(TARGET lathe_arrow)
    install(TARGETS lathe_arrow DESTINATION ${folder})
  endif()
  if(arrow_libraries)
    install(FILES ${arrow_libraries} DESTINATION ${folder})
    install(DIRECTORY ${arrow_licences}/ DESTINATION ${licence_folder})
  endif()
endfunction()

if(NOT LATHE_ARROW)
  message(STATUS "${without_arrow}: LATHE_ARROW is off.")
  return()
endif()

find_package(Parquet CONFIG QUIET)
if(TARGET Parquet::parquet_shared AND Parquet_VERSION VERSION_GREATER_EQUAL 21)
  add_library(lathe_apache_arrow INTERFACE)
  target_link_libraries(lathe_apache_arrow INTERFACE Parquet::parquet_shared Arrow::arrow_shared)
  return()
endif()

set(arrow_version 27.0.0)
set(arrow_soversion 2700)
set(arrow_sha256_x86_64 0502f77ea3847a587be5733d53be2e6ddc5ebebea47e75bd0803b62fc2c0df94)
set(arrow_sha256_aarch64 f31c4913cc787c483612727d6464d8925271902d5d54f508f05f04cb30d0b4a4)
set(arrow_sha256 ${arrow_sha256_${CMAKE_SYSTEM_PROCESSOR}})
set(arrow_folder ${PROJECT_BINARY_DIR}/arrow-${arrow_version})
set(arrow_names libarrow.so.${arrow_soversion} libparquet.so.${arrow_soversion})
set(arrow_licences ${arrow_folder}/pyarrow-${arrow_version}.dist-info/licenses)
if(arrow_sha256 AND NOT EXISTS ${arrow_licences}/NOTICE.txt)  # which is unpacked last
  list(TRANSFORM arrow_names PREPEND pyarrow/ OUTPUT_VARIABLE patterns)
  lathe_fetch_wheel(${arrow_folder} pyarrow==${arrow_version} ${arrow_sha256} ${CMAKE_SYSTEM_PROCESSOR}
                    ${patterns} pyarrow/include/* *.dist-info/licenses/*)
endif()
if(NOT EXISTS ${arrow_licences}/NOTICE.txt)
  message(STATUS "${without_arrow}: install pip and go online, or install Arrow 21 or later (libparquet-dev).")
  return()
endif()

# They lie beside the module that uses them, before and after installing.
list(TRANSFORM arrow_names PREPEND ${PROJECT_BINARY_DIR}/lib/ OUTPUT_VARIABLE arrow_libraries)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
foreach(name ${arrow_names})
  file(CREATE_LINK ${arrow_folder}/pyarrow/${name} ${PROJECT_BINARY_DIR}/lib/${name} COPY_ON_ERROR)
endforeach()
add_library(lathe_apache_arrow INTERFACE)
target_include_directories(lathe_apache_arrow SYSTEM INTERFACE ${arrow_folder}/pyarrow/include)
target_link_libraries(lathe_apache_arrow INTERFACE ${arrow_libraries})
