# Defines a binding of `kernels` for each TensorFlow and each Python. Each has its own copy of the
# XLA handlers, since the FFI's structures differ between releases.

# `packages` is the folder that holds the binding's headers.
function(add_binding target file packages)
  add_library(${target} MODULE ${ARGN})
  set_target_properties(${target} PROPERTIES PREFIX "" OUTPUT_NAME ${file} SUFFIX .so)
  target_compile_options(${target} PRIVATE -ffile-prefix-map=${packages}=.)
  # A binding only passes arguments on, so its compile time matters more than its speed.
  target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O1>)
  target_link_libraries(${target} PRIVATE kernels)
  install(TARGETS ${target} LIBRARY DESTINATION ${KF_DESTINATION})
endfunction()

# A handler runs under the FFI versions of the twelve months after its own, and under none before.
# So backend.py asks for the headers of the oldest supported jaxlib.
installed_path(ffi_headers jaxlib jaxlib/include)

# gold reads TensorFlow's libraries in a tenth of the time. It is no longer developed, so it links
# only a binding that a user is waiting for.
if(KF_PREBUILT)
  include(CheckLinkerFlag)
  check_linker_flag(CXX -fuse-ld=gold has_gold)
  add_link_options($<$<BOOL:${has_gold}>:-fuse-ld=gold>)
endif()

foreach(entry ${KF_TENSORFLOWS})
  string(REGEX MATCH "^([^=]+)=(.+)$" _ "${entry}")
  set(abi ${CMAKE_MATCH_1})
  set(package ${CMAKE_MATCH_2})
  set(target tensorflow-${abi})
  add_binding(${target} libkeras_fused_tensorflow-${abi} ${package} cc/tensorflow/ops.cc
              cc/tensorflow/xla_lowering.cc cc/xla/handlers.cc)
  target_include_directories(
    ${target} SYSTEM PRIVATE ${package}/include ${package}/include/external/highwayhash
                             ${package}/include/external/farmhash_archive/src)
  target_compile_definitions(${target} PRIVATE NDEBUG EIGEN_MAX_ALIGN_BYTES=64)
  target_link_directories(${target} PRIVATE ${package})
  target_link_libraries(${target} PRIVATE -l:libtensorflow_framework.so.2 -l:libtensorflow_cc.so.2)
  if(NOT ffi_headers)
    set(ffi_headers ${package}/include)
  endif()
endforeach()

installed_path(pybind11_headers pybind11 pybind11/include)
if(NOT pybind11_headers)
  message(FATAL_ERROR "Building needs pybind11. Install the `build` extra.")
endif()
if(NOT KF_PYTHONS)
  set(KF_PYTHONS ${Python_EXECUTABLE})
endif()
foreach(python ${KF_PYTHONS})
  python_facts(${python} abi headers)
  set(target _kernels.${abi})
  add_binding(${target} ${target} ${pybind11_headers} cc/python/module.cc)
  target_include_directories(${target} SYSTEM PRIVATE ${headers} ${pybind11_headers})
  target_compile_options(${target} PRIVATE -ffile-prefix-map=${headers}=.)
  # Beside PyTorch alone there are no FFI headers, and nothing would call the handlers.
  if(ffi_headers)
    target_sources(${target} PRIVATE cc/xla/handlers.cc)
    target_include_directories(${target} SYSTEM PRIVATE ${ffi_headers})
    target_compile_options(${target} PRIVATE -ffile-prefix-map=${ffi_headers}=.)
    target_compile_definitions(${target} PRIVATE KF_XLA)
  endif()
  if(KF_CUDA_VERSION)
    target_compile_definitions(${target} PRIVATE KF_CUDA)
  endif()
endforeach()
