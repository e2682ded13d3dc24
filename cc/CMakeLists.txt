include_directories(${CMAKE_CURRENT_SOURCE_DIR})

# Each .cc file in a family's folder is compiled once for the CPU and once by nvcc.
file(GLOB op_sources CONFIGURE_DEPENDS kernels/*/*.cc)
list(FILTER op_sources EXCLUDE REGEX /core/)
add_library(keras_fused_kernels SHARED ${op_sources} kernels/core/kernel.cc kernels/core/threads.cc)
# Without contraction, an expression rounds the same way in every kernel that has it.
target_compile_options(
  keras_fused_kernels PRIVATE
  $<$<COMPILE_LANGUAGE:CXX>:-Wall -fopenmp-simd -fno-math-errno -fno-trapping-math -ffp-contract=off>)
# GCC otherwise copies lanes in 16-byte halves, and each 32-byte load of them stalls.
include(CheckCompilerFlag)
check_compiler_flag(CXX -mmove-max=256 KF_WIDE_MOVES)
if(KF_WIDE_MOVES)
  target_compile_options(keras_fused_kernels PRIVATE
                         $<$<COMPILE_LANGUAGE:CXX>:-mmove-max=256 -mstore-max=256>)
endif()
# Another copy of the CUDA runtime lives in the process. Ours stays private.
target_link_options(keras_fused_kernels PRIVATE LINKER:--exclude-libs,ALL)

if(KF_CUDA_VERSION)
  foreach(source ${op_sources})
    cmake_path(GET source STEM stem)
    file(CONFIGURE OUTPUT ${stem}.cu CONTENT "#include \"${source}\"\n")
    target_sources(keras_fused_kernels PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${stem}.cu)
  endforeach()
  target_sources(keras_fused_kernels PRIVATE kernels/core/gpu.cu)
  # For nvcc alone, so that ccache shares the CPU objects with a build that has no CUDA.
  target_include_directories(keras_fused_kernels SYSTEM PRIVATE
                             $<$<COMPILE_LANGUAGE:CUDA>:${CUTLASS_INCLUDE}>)
  target_compile_options(
    keras_fused_kernels PRIVATE
    $<$<COMPILE_LANGUAGE:CUDA>:--extended-lambda --expt-relaxed-constexpr -Xfatbin=-compress-all>)
  target_compile_definitions(keras_fused_kernels INTERFACE KF_CUDA)
endif()

add_library(keras_fused_tensorflow MODULE tensorflow/ops.cc tensorflow/xla_lowering.cc xla/handlers.cc)
target_link_libraries(keras_fused_tensorflow PRIVATE keras_fused_kernels tensorflow)

execute_process(COMMAND ${Python_EXECUTABLE} -m pybind11 --cmakedir
                OUTPUT_VARIABLE pybind11_DIR OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(pybind11 CONFIG REQUIRED)
pybind11_add_module(_kernels NO_EXTRAS python/module.cc xla/handlers.cc)
target_include_directories(_kernels SYSTEM PRIVATE ${FFI_INCLUDE} ${TF_INCLUDE}/external/dlpack/include)
target_link_libraries(_kernels PRIVATE keras_fused_kernels)

install(TARGETS keras_fused_kernels keras_fused_tensorflow _kernels LIBRARY DESTINATION ${KF_DESTINATION})
