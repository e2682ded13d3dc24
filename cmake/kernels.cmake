# Defines the target `kernels`, and the file build.json that describes it.

# Each .cc file in a family's folder is compiled once for the CPU and once by nvcc.
file(GLOB sources RELATIVE ${PROJECT_SOURCE_DIR}/cc CONFIGURE_DEPENDS cc/kernels/*/*.cc)
list(TRANSFORM sources PREPEND cc/ OUTPUT_VARIABLE cpu_sources)
add_library(kernels SHARED ${cpu_sources})

# Two different builds may be tried in one process, where one name would mean one library.
string(MD5 variant
       "${KF_CUDA_VERSION} ${KF_ARCHITECTURES} ${KF_PTX} ${KF_COMPILED_AS} ${CMAKE_CXX_COMPILER_VERSION}")
string(SUBSTRING ${variant} 0 8 variant)
set(KF_LIBRARY libkeras_fused_kernels-${variant}.so)
set_target_properties(kernels PROPERTIES OUTPUT_NAME keras_fused_kernels-${variant})

# Without contraction, an expression rounds the same way in every kernel that has it.
target_compile_options(
  kernels PRIVATE
  $<$<COMPILE_LANGUAGE:CXX>:-Wall -fopenmp-simd -fno-math-errno -fno-trapping-math -ffp-contract=off>)
# GCC otherwise copies lanes in 16-byte halves, and each 32-byte load of them stalls.
include(CheckCompilerFlag)
check_compiler_flag(CXX -mmove-max=256 KF_WIDE_MOVES)
if(KF_WIDE_MOVES)
  target_compile_options(kernels PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-mmove-max=256 -mstore-max=256>)
endif()

if(KF_CUDA_VERSION)
  list(FILTER sources EXCLUDE REGEX /core/)
  foreach(source ${sources})
    cmake_path(GET source STEM stem)
    file(CONFIGURE OUTPUT ${stem}.cu CONTENT "#include \"${source}\"\n")
    target_sources(kernels PRIVATE ${PROJECT_BINARY_DIR}/${stem}.cu)
  endforeach()
  target_sources(kernels PRIVATE cc/kernels/core/gpu.cu)
  installed_path(cutlass nvidia-cutlass cutlass_library/source/include)
  if(NOT cutlass)
    message(FATAL_ERROR "The CUDA kernels need nvidia-cutlass. Install the `build` extra.")
  endif()
  # For nvcc alone, so that ccache shares the CPU objects with a build that has no CUDA.
  target_include_directories(kernels SYSTEM PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:${cutlass}>)
  target_compile_options(
    kernels PRIVATE
    $<$<COMPILE_LANGUAGE:CUDA>:--extended-lambda --expt-relaxed-constexpr -Xfatbin=-compress-all>)
endif()

configure_file(cmake/build.json.in build.json)
install(TARGETS kernels LIBRARY DESTINATION ${KF_DESTINATION})
install(FILES ${PROJECT_BINARY_DIR}/build.json DESTINATION ${KF_DESTINATION})
