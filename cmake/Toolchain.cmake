# Finds nvcc, a host compiler and ccache.

# Sets CMAKE_CUDA_COMPILER, or else says in `problem` why the module cannot be built.
function(halo_find_compilers problem)
  set(nvcc "${CMAKE_CUDA_COMPILER}")
  foreach(variable CUDA_HOME CUDA_PATH)
    if(NOT nvcc AND NOT "$ENV{${variable}}" STREQUAL "")
      unset(nvcc)
      file(TO_CMAKE_PATH "$ENV{${variable}}" home)
      find_program(nvcc nvcc PATHS "${home}/bin" NO_DEFAULT_PATH NO_CACHE)
      if(NOT nvcc)
        message(WARNING "Halo: ${variable} is ${home}, which has no bin/nvcc.")
      endif()
    endif()
  endforeach()
  if(NOT nvcc)
    unset(nvcc)
    find_program(nvcc nvcc PATHS ENV PATH NO_DEFAULT_PATH NO_CACHE)
  endif()
  if(NOT nvcc)
    set(${problem} "nvcc was not found through CUDA_HOME, CUDA_PATH or PATH" PARENT_SCOPE)
    return()
  endif()

  execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE banner ERROR_QUIET)
  if(NOT banner MATCHES "release ([0-9]+)" OR CMAKE_MATCH_1 LESS 12)
    set(${problem} "${nvcc} is not the nvcc of CUDA 12 or later" PARENT_SCOPE)
    return()
  endif()

  include(CheckLanguage)
  check_language(CXX)
  if(NOT CMAKE_CXX_COMPILER)
    unset(CMAKE_CXX_COMPILER CACHE)  # look again next time
    set(${problem} "nvcc needs a C++ compiler (g++ or MSVC), and none was found" PARENT_SCOPE)
    return()
  endif()
  set(CMAKE_CUDA_COMPILER "${nvcc}" CACHE FILEPATH "nvcc")
endfunction()

# Call after enable_language(): MSVC's compiler checks fail through a launcher.
function(halo_use_ccache)
  find_program(ccache ccache NO_CACHE)
  if(NOT HALO_CCACHE OR NOT ccache)
    message(STATUS "Halo: building without ccache")
    return()
  endif()
  message(STATUS "Halo: using ${ccache}")
  # A base directory makes paths relative, so that other checkouts hit. Depend mode spares a miss
  # a second run of the preprocessor.
  set(launcher "${CMAKE_COMMAND}" -E env "CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}" CCACHE_DEPEND=1
      "${ccache}")
  foreach(language CXX CUDA)
    if(NOT CMAKE_${language}_COMPILER_LAUNCHER)
      set(CMAKE_${language}_COMPILER_LAUNCHER "${launcher}" PARENT_SCOPE)
    endif()
  endforeach()
endfunction()
