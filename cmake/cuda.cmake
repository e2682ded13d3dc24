# Enables CUDA if nvcc 12.5 or later is found. Sets KF_CUDA_VERSION, KF_ARCHITECTURES to the compute
# capabilities that get machine code, and KF_PTX to the one whose PTX serves any later GPU.
#
# KERAS_FUSED_CUDA_ARCHITECTURES in the environment lists compute capabilities, such as "80;90", or
# is "none". The default is the local GPUs, or without one every supported generation.
#
# It may also be one virtual architecture, such as "compute_80", which becomes KF_COMPILED_AS. The
# sources then take that card's branches, and only the last step makes machine code for a Hopper.
string(REGEX MATCHALL "compute_[0-9]+|[0-9]+|none" wanted "$ENV{KERAS_FUSED_CUDA_ARCHITECTURES}")
if(wanted STREQUAL "none")
  return()
endif()
find_program(KF_NVCC nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(KF_NVCC)
  execute_process(COMMAND ${KF_NVCC} --version OUTPUT_VARIABLE banner)
  string(REGEX MATCH "release ([0-9.]+)" _ "${banner}")
  set(nvcc_version ${CMAKE_MATCH_1})
endif()
if(NOT nvcc_version VERSION_GREATER_EQUAL 12.5)
  if(wanted)
    message(FATAL_ERROR "KERAS_FUSED_CUDA_ARCHITECTURES=${wanted} needs nvcc 12.5 or later.")
  endif()
  message(WARNING "Found no nvcc 12.5 or later. Only the CPU kernels are built.")
  return()
endif()

include(${CMAKE_CURRENT_LIST_DIR}/architectures.cmake)
if(NOT KF_ARCHITECTURES AND NOT KF_PTX)
  message(WARNING "The CUDA kernels need compute capability 7.5 or later, and were asked for "
                  "${wanted}. Only the CPU kernels are built.")
  return()
endif()

# Capability 9.0 is sm_90a, for wgmma.
list(TRANSFORM KF_ARCHITECTURES REPLACE "^90$" "90a" OUTPUT_VARIABLE CMAKE_CUDA_ARCHITECTURES)
list(TRANSFORM CMAKE_CUDA_ARCHITECTURES APPEND "-real")
if(KF_PTX)
  list(REMOVE_ITEM CMAKE_CUDA_ARCHITECTURES ${KF_PTX}-real)
  if(KF_PTX IN_LIST KF_ARCHITECTURES)
    list(APPEND CMAKE_CUDA_ARCHITECTURES ${KF_PTX})
  else()
    list(APPEND CMAKE_CUDA_ARCHITECTURES ${KF_PTX}-virtual)
  endif()
endif()
if(KF_COMPILED_AS)
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  add_compile_options($<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_${KF_COMPILED_AS},code=sm_90>)
endif()
set(CMAKE_CUDA_COMPILER ${KF_NVCC})
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
enable_language(CUDA)
set(KF_CUDA_VERSION ${nvcc_version})
