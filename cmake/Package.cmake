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
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "libdnnl2, openmpi-bin")
include(CPack)
