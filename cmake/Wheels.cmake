# lathe_pip_download(FOLDER REQUIREMENT SHA256 OPTIONS...) has pip download a package in FOLDER, which is also its
# temporary folder. It leaves nothing there if pip is missing or offline, or if the file has another hash. What pip
# complained of is left in pip_errors.
function(lathe_pip_download folder requirement sha256)
  file(WRITE ${folder}/requirements.txt "${requirement} --hash=sha256:${sha256}\n")
  set(errors "pip is not installed.")
  # An environment that builds a Python package may have no pip, and hides it with PYTHONPATH, which -E ignores.
  foreach(python ${Python_EXECUTABLE} python3 /usr/bin/python3)
    execute_process(COMMAND ${python} -E -m pip --version RESULT_VARIABLE status OUTPUT_QUIET ERROR_QUIET)
    if(status EQUAL 0)
      message(STATUS "Fetching ${requirement} with pip")
      execute_process(
        COMMAND ${CMAKE_COMMAND} -E env TMPDIR=${folder} ${python} -E -m pip download --quiet
                --disable-pip-version-check --retries 1 --no-deps ${ARGN} -r requirements.txt
        WORKING_DIRECTORY ${folder} ERROR_VARIABLE errors)
      break()
    endif()
  endforeach()
  string(STRIP "${errors}" errors)
  set(pip_errors "${errors}" PARENT_SCOPE)
endfunction()

# lathe_fetch_wheel(FOLDER REQUIREMENT SHA256 PROCESSOR PATTERNS...) unpacks those files of a Python wheel into FOLDER.
function(lathe_fetch_wheel folder requirement sha256 processor)
  lathe_pip_download(${folder} ${requirement} ${sha256}
                     --only-binary :all: --python-version 3.11 --platform manylinux_2_28_${processor})
  file(GLOB wheel ${folder}/*.whl)
  if(wheel)
    file(ARCHIVE_EXTRACT INPUT ${wheel} DESTINATION ${folder} PATTERNS ${ARGN})
    file(REMOVE ${wheel})
  else()
    message(STATUS "${pip_errors}")
  endif()
endfunction()

# lathe_fetch_sources(FOLDER NAME VERSION SHA256) makes FOLDER the unpacked source archive of a Python package.
# pip checks the hash, unpacks the archive, and would then install unpinned build tools to read its metadata. Without
# build isolation it installs none and usually fails there, and --no-clean keeps what it has unpacked.
function(lathe_fetch_sources folder name version sha256)
  set(work ${folder}.part)
  file(REMOVE_RECURSE ${work})
  lathe_pip_download(${work} ${name}==${version} ${sha256} --no-binary ${name} --no-build-isolation --no-clean)
  file(GLOB unpacked ${work}/pip-download-*/${name}*/PKG-INFO)
  if(unpacked)
    cmake_path(GET unpacked PARENT_PATH unpacked)
    file(REMOVE_RECURSE ${folder})
    file(RENAME ${unpacked} ${folder})
  else()
    message(STATUS "${pip_errors}")
  endif()
  file(REMOVE_RECURSE ${work})
endfunction()
