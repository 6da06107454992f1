# What `cmake --install` installs. The Python wheel has its own rules, in python/.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

# The program, and the modules that it loads to serve and to read Parquet.
set(module_folder ${CMAKE_INSTALL_LIBDIR}/lathe)
file(RELATIVE_PATH to_module ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR}/lathe)
# One search path serves before and after installing. To make room for a second, CMake would pad the first with an
# empty entry, which means the current folder.
set_target_properties(lathe PROPERTIES INSTALL_RPATH "$ORIGIN/lib;$ORIGIN/${to_module}")
install(TARGETS lathe)
if(TARGET lathe_http)
  set(http_module lathe_http)
  install(TARGETS lathe_http DESTINATION ${module_folder})
endif()
set(doc_folder ${CMAKE_INSTALL_DATADIR}/doc/lathe)
lathe_install_arrow(${module_folder} ${doc_folder}/arrow)
lathe_install_xgrammar_licences(${doc_folder}/xgrammar)

# liblathe.so holds all that the public headers need, so its users link none of our dependencies. The static
# libraries hide every symbol, so the sources that define the interface are compiled again.
file(GLOB api_sources CONFIGURE_DEPENDS src/api/*.cpp)
add_library(lathe_shared SHARED src/core/version.cpp)
lathe_add_sources(lathe_shared ${api_sources})
target_link_libraries(lathe_shared PRIVATE lathe_train lathe_generate)
target_include_directories(lathe_shared INTERFACE $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_definitions(lathe_shared PRIVATE LATHE_VERSION="${PROJECT_VERSION}")
target_compile_features(lathe_shared PUBLIC cxx_std_20)
target_compile_options(lathe_shared PRIVATE $<$<CONFIG:Release>:-O1>)
set(exports ${CMAKE_CURRENT_LIST_DIR}/exports.map)
target_link_options(lathe_shared PRIVATE LINKER:--version-script=${exports})
# The options are plain structs, so a new minor version may change their layout.
set_target_properties(lathe_shared PROPERTIES
  OUTPUT_NAME lathe EXPORT_NAME api LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/shared
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  CXX_VISIBILITY_PRESET default VISIBILITY_INLINES_HIDDEN ON LINK_DEPENDS ${exports} EXPORT_COMPILE_COMMANDS OFF
  INSTALL_RPATH $ORIGIN/lathe)
set_target_properties(lathe ${http_module} lathe_shared PROPERTIES
  BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS lathe_shared EXPORT Lathe)
install(DIRECTORY include/lathe TYPE INCLUDE)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/Lathe)
install(EXPORT Lathe NAMESPACE lathe:: FILE LatheConfig.cmake DESTINATION ${package_folder})
write_basic_package_version_file(LatheConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/LatheConfigVersion.cmake DESTINATION ${package_folder})

# lathe_completion(SHELL NAME FOLDERS...) installs that shell's script as share/FOLDER/NAME.
add_custom_target(installed_files ALL DEPENDS lathe lathe_shared)
function(lathe_completion shell name)
  set(script ${PROJECT_BINARY_DIR}/completion.${shell})
  add_custom_command(OUTPUT ${script} COMMAND lathe completion ${shell} > ${script} DEPENDS lathe)
  target_sources(installed_files PRIVATE ${script})
  foreach(folder ${ARGN})
    install(FILES ${script} RENAME ${name} DESTINATION ${CMAKE_INSTALL_DATADIR}/${folder})
  endforeach()
endfunction()
lathe_completion(bash lathe bash-completion/completions)
lathe_completion(fish lathe.fish fish/vendor_completions.d)
lathe_completion(zsh _lathe zsh/site-functions zsh/vendor-completions)  # under /usr, Debian reads only the second

install(FILES README.md LICENSE DESTINATION ${doc_folder})
install(DIRECTORY docs examples DESTINATION ${doc_folder})
