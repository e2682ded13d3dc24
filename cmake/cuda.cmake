# Enables CUDA if nvcc 12.5 or later is found, and sets KF_CUDA_VERSION and KF_ARCHITECTURES.
#
# KERAS_FUSED_CUDA_ARCHITECTURES in the environment lists compute capabilities, such as "80;90", or
# is "none". The default is the local GPUs, or without one every supported generation.
string(REGEX MATCHALL "[0-9]+|none" wanted "$ENV{KERAS_FUSED_CUDA_ARCHITECTURES}")
find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(wanted STREQUAL "none")
  return()
endif()
if(CMAKE_CUDA_COMPILER)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE banner)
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

if(NOT wanted)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE local ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]\n" local "${local}")
  string(REGEX REPLACE "[.\n]" "" wanted "${local}")
  list(REMOVE_DUPLICATES wanted)
endif()
if(NOT wanted)
  set(wanted 75 80 90)
  if(nvcc_version VERSION_GREATER_EQUAL 12.8)
    list(APPEND wanted 100 120)
  endif()
endif()

# Capability 9.0 is always sm_90a, for wgmma. The PTX of 8.0 serves any later GPU.
set(KF_ARCHITECTURES ${wanted})
list(TRANSFORM wanted REPLACE "^90$" "90a")
list(TRANSFORM wanted APPEND "-real")
list(TRANSFORM wanted REPLACE "^80-real$" "80")
set(CMAKE_CUDA_ARCHITECTURES ${wanted})
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
enable_language(CUDA)
set(KF_CUDA_VERSION ${nvcc_version})

execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "from importlib.metadata import distribution; print(distribution('nvidia-cutlass').locate_file('cutlass_library/source/include'), end='')"
  OUTPUT_VARIABLE CUTLASS_INCLUDE
  COMMAND_ERROR_IS_FATAL ANY)
