# Turns the `wanted` compute capabilities into KF_ARCHITECTURES, KF_PTX and KF_COMPILED_AS, for the
# nvcc at KF_NVCC.
execute_process(COMMAND ${KF_NVCC} --list-gpu-code OUTPUT_VARIABLE known)
string(REGEX MATCHALL "[0-9]+" known "${known}")

set(KF_COMPILED_AS)
if(wanted MATCHES "^compute_(75|80|86|89)$")
  set(KF_COMPILED_AS ${CMAKE_MATCH_1})
  set(wanted 90)
elseif(wanted MATCHES "compute_")
  message(FATAL_ERROR "KERAS_FUSED_CUDA_ARCHITECTURES takes one of compute_75, compute_80, "
                      "compute_86 and compute_89 by itself. Received: ${wanted}")
endif()

if(NOT wanted)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE local ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]\n" local "${local}")
  string(REGEX REPLACE "[.\n]" "" wanted "${local}")
endif()
if(NOT wanted)
  set(wanted 75 80 90 100 120)
endif()
list(REMOVE_DUPLICATES wanted)

# A GPU before 7.5 gets the reference. One that this nvcc does not know gets the PTX of 8.0, which
# the driver compiles.
set(KF_ARCHITECTURES)
set(KF_PTX)
foreach(capability ${wanted})
  if(capability GREATER_EQUAL 75 AND capability IN_LIST known)
    list(APPEND KF_ARCHITECTURES ${capability})
  endif()
  if(capability EQUAL 80 OR (capability GREATER 80 AND NOT capability IN_LIST known))
    set(KF_PTX 80)
  endif()
endforeach()
message(STATUS "GPU code: machine code for [${KF_ARCHITECTURES}], PTX for [${KF_PTX}]")
