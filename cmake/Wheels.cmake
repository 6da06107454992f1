# lathe_pip_download(FOLDER REQUIREMENT SHA256 OPTIONS...) leaves a package's file in FOLDER. It leaves none there
# if pip is missing or offline, or if the file has another hash.
function(lathe_pip_download folder requirement sha256)
  file(WRITE ${folder}/requirements.txt "${requirement} --hash=sha256:${sha256}\n")
  # An environment that builds a Python package may have no pip, and hides it with PYTHONPATH, which -E ignores.
  foreach(python ${Python_EXECUTABLE} python3 /usr/bin/python3)
    execute_process(COMMAND ${python} -E -m pip --version RESULT_VARIABLE status OUTPUT_QUIET ERROR_QUIET)
    if(status EQUAL 0)
      message(STATUS "Fetching ${requirement} with pip")
      execute_process(
        COMMAND ${python} -E -m pip download --quiet --disable-pip-version-check --retries 1 --no-deps ${ARGN}
                -r requirements.txt
        WORKING_DIRECTORY ${folder} ERROR_QUIET)
      break()
    endif()
  endforeach()
endfunction()

# lathe_unpack(FOLDER GLOB PATTERNS...) unpacks those files of the archive in FOLDER, if there is one, and removes it.
function(lathe_unpack folder glob)
  file(GLOB archive ${folder}/${glob})
  if(archive)
    file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${folder} PATTERNS ${ARGN})
    file(REMOVE ${archive})
  endif()
endfunction()

# lathe_fetch_wheel(FOLDER REQUIREMENT SHA256 PROCESSOR PATTERNS...) unpacks those files of a Python wheel into FOLDER.
function(lathe_fetch_wheel folder requirement sha256 processor)
  lathe_pip_download(${folder} ${requirement} ${sha256}
                     --only-binary :all: --python-version 3.11 --platform manylinux_2_28_${processor})
  lathe_unpack(${folder} *.whl ${ARGN})
endfunction()

# lathe_fetch_sources(FOLDER NAME VERSION SHA256 PATTERNS...) does the same with a package's source archive.
function(lathe_fetch_sources folder name version sha256)
  lathe_pip_download(${folder} ${name}==${version} ${sha256} --no-binary ${name})
  lathe_unpack(${folder} *.tar.gz ${ARGN})
endfunction()
