# lathe_fetch_wheel(FOLDER REQUIREMENT SHA256 PROCESSOR PATTERNS...) unpacks those files of a Python wheel into
# FOLDER. It leaves none there if pip is missing or offline, or if the wheel has another hash.
function(lathe_fetch_wheel folder requirement sha256 processor)
  file(WRITE ${folder}/requirements.txt "${requirement} --hash=sha256:${sha256}\n")
  # An environment that builds a Python package may have no pip, and hides it with PYTHONPATH, which -E ignores.
  foreach(python ${Python_EXECUTABLE} python3 /usr/bin/python3)
    execute_process(COMMAND ${python} -E -m pip --version RESULT_VARIABLE status OUTPUT_QUIET ERROR_QUIET)
    if(status EQUAL 0)
      message(STATUS "Fetching ${requirement} with pip")
      execute_process(
        COMMAND ${python} -E -m pip download --quiet --disable-pip-version-check --retries 1 --no-deps
                --only-binary :all: --python-version 3.11 --platform manylinux_2_28_${processor} -r requirements.txt
        WORKING_DIRECTORY ${folder} ERROR_QUIET)
      break()
    endif()
  endforeach()
  file(GLOB wheel ${folder}/*.whl)
  if(wheel)
    file(ARCHIVE_EXTRACT INPUT ${wheel} DESTINATION ${folder} PATTERNS ${ARGN})
    file(REMOVE ${wheel})
  endif()
endfunction()
