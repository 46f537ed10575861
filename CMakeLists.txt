# Builds kernels_native/_C, the optional module that holds the kernels ready compiled.
# docs/building.md describes the options.
cmake_minimum_required(VERSION 3.27...4.1)
project(halo LANGUAGES NONE)

set(HALO_COMPUTE_CAPS "" CACHE STRING "Architectures, such as 86;90 or all")
option(HALO_REQUIRE_MODULE "Fail, rather than warn, if the module cannot be built" OFF)
option(HALO_CCACHE "Use ccache when it is present" ON)
set(HALO_CSRC "${PROJECT_SOURCE_DIR}/kernels_native/csrc")
set(HALO_GENERATED "${PROJECT_BINARY_DIR}/kernels/generated")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
# For scripts/build_inventory.py.
cmake_file_api(QUERY API_VERSION 1 CODEMODEL 2 CACHE 2)
unset(HALO_SKIP_REASON CACHE)

macro(halo_skip_module reason)
  if(HALO_REQUIRE_MODULE)
    message(FATAL_ERROR "Halo: cannot build the module: ${reason}.")
  endif()
  set(HALO_SKIP_REASON "${reason}" CACHE INTERNAL "Why there is no module")
  message(WARNING "Halo: not building the module: ${reason}. The pack installs without it, and "
                  "compiles its kernels on first use with the NVRTC that comes with torch.")
  return()
endmacro()

function(halo_generate output)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -B "${PROJECT_SOURCE_DIR}/cmake/generate.py" ${ARGN}
    OUTPUT_VARIABLE printed ERROR_VARIABLE error RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "Halo: ${error}")
  endif()
  set(${output} "${printed}" PARENT_SCOPE)
endfunction()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
halo_generate(families families)
set(HALO_FAMILIES "${families}" CACHE INTERNAL "Every kernel group, built or not")
set(wanted_groups "")
foreach(group IN LISTS HALO_FAMILIES)
  string(TOUPPER "HALO_WITH_${group}" group_option)
  option(${group_option} "Build the ${group} kernels" ON)
  if(${group_option})
    list(APPEND wanted_groups ${group})
  endif()
endforeach()

include(cmake/Toolchain.cmake)
halo_find_compilers(problem)
if(problem)
  halo_skip_module("${problem}")
endif()

string(REPLACE ";" "," caps "${HALO_COMPUTE_CAPS}")
halo_generate(unused units --nvcc "${CMAKE_CUDA_COMPILER}" --out "${HALO_GENERATED}"
              "--caps=${caps}" --families ${wanted_groups})
include("${HALO_GENERATED}/plan.cmake")
list(JOIN HALO_ARCHITECTURES "," architectures)
message(STATUS "Halo: ${CMAKE_CUDA_COMPILER} builds for ${architectures} "
               "(${HALO_ARCHITECTURES_ORIGIN})")
# Each unit holds the digest of its source, so an edit has to run the generator again.
file(GLOB_RECURSE generator_inputs "${HALO_CSRC}/*.cuh" cmake/*.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${generator_inputs}
             kernels_native/catalog/abi.py kernels_native/catalog/params.py kernels_native/catalog/sources.py
             kernels_native/catalog/variants.py _version.py)

set(CMAKE_CUDA_ARCHITECTURES OFF)  # each unit has its own list
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)  # so the module imports with no toolkit and no driver
enable_language(CXX CUDA)
halo_use_ccache()

add_subdirectory(cmake/kernels kernels)
if(NOT HALO_KERNEL_LIBRARIES)
  halo_skip_module("no kernel group that is switched on runs on ${architectures}")
endif()

find_package(Python 3.10 COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
if(NOT Python_Development.Module_FOUND)
  set_target_properties(${HALO_KERNEL_LIBRARIES} PROPERTIES EXCLUDE_FROM_ALL ON)
  halo_skip_module("${Python_EXECUTABLE} has no development headers")
endif()
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_DIR OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(STRINGS _version.py version REGEX "^__version__")
string(REGEX MATCH "\".*\"" version "${version}")

# STABLE_ABI takes effect in wheels for Python 3.12 and later.
nanobind_add_module(_C STABLE_ABI NB_STATIC "${HALO_CSRC}/binding.cpp")
target_link_libraries(_C PRIVATE ${HALO_KERNEL_LIBRARIES})
target_include_directories(_C PRIVATE "${HALO_GENERATED}")
target_include_directories(_C SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_definitions(_C PRIVATE "HALO_VERSION=${version}"
                           "HALO_ARCHITECTURES=${architectures}")
install(TARGETS _C LIBRARY DESTINATION kernels_native)
