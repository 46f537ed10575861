# One object library for each group, of one generated unit for each variant.
#
# Nothing here knows of Python or the version. Being a directory of its own, it also keeps its
# objects when scikit-build-core clears the top one for a new environment.

set(libraries "")
foreach(group IN LISTS HALO_FAMILIES)
  if(NOT HALO_VARIANTS_${group})
    message(STATUS "Halo: leaving out the ${group} kernels")
    continue()
  endif()
  set(library halo_${group})
  list(APPEND libraries ${library})
  add_library(${library} OBJECT)
  foreach(variant IN LISTS HALO_VARIANTS_${group})
    set(unit "${HALO_GENERATED}/${variant}.cu")
    target_sources(${library} PRIVATE "${unit}")
    set_source_files_properties("${unit}" PROPERTIES COMPILE_OPTIONS "${HALO_GENCODE_${variant}}")
  endforeach()
  target_include_directories(${library} PRIVATE "${HALO_CSRC}")
  target_compile_options(${library} PRIVATE ${HALO_DEVICE_OPTIONS} -Xptxas=--warn-on-spills)
  set_target_properties(${library} PROPERTIES
    POSITION_INDEPENDENT_CODE ON
    CUDA_VISIBILITY_PRESET hidden)
endforeach()
set(HALO_KERNEL_LIBRARIES "${libraries}" PARENT_SCOPE)
