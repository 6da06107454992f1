# `cpack` packs what Install.cmake installs into a Debian package.
set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_NAME lathe)
set(CPACK_PACKAGE_CONTACT "The Lathe project")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Pretrains, fine-tunes and samples language models")
string(CONCAT CPACK_PACKAGE_DESCRIPTION
  "One native program that reads and writes the files of transformers and PEFT,\n"
  "with its C++ library, headers and manual.")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)

# dpkg-shlibdeps finds what is linked. The rest is opened at run time: libcurl to download, and oneDNN for AMX.
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS "libcurl4 | libcurl3-gnutls, ca-certificates")
set(recommended)
if(LATHE_ONEDNN)
  # The name of its package differs between releases.
  file(REAL_PATH ${DNNL_LIBRARY} dnnl_file)
  execute_process(COMMAND dpkg-query --search ${dnnl_file} OUTPUT_VARIABLE owner ERROR_QUIET)
  string(REGEX MATCH "^[^: ]+" owner "${owner}")
  list(APPEND recommended ${owner})
endif()
if(LATHE_MPI AND MPI_CXX_LIB_NAMES MATCHES mpich)
  list(APPEND recommended mpich)
elseif(LATHE_MPI)
  list(APPEND recommended openmpi-bin)
endif()
list(JOIN recommended ", " CPACK_DEBIAN_PACKAGE_RECOMMENDS)
include(CPack)
