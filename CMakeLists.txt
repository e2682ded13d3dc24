# Builds the kernel library, which knows no framework, and the thin bindings that load it: a pybind11
# module for each Python, and an op library for each TensorFlow. pip comes here through
# cmake/backend.py, and `python -m keras_fused build` directly.
cmake_minimum_required(VERSION 3.26)
project(keras_fused LANGUAGES NONE)

set(KF_DESTINATION keras_fused/native/lib CACHE STRING "Where the compiled code is installed")
set(KF_TENSORFLOWS "" CACHE STRING "ABI=FOLDER for each TensorFlow package to bind to")
set(KF_PYTHONS "" CACHE STRING "The interpreters to build the module for, if not the building one")
set(KF_PREBUILT "" CACHE STRING "A kernel library to bind to, in place of compiling one")

# The wheel carries its sources, for `python -m keras_fused build`.
if(SKBUILD)
  install(FILES CMakeLists.txt DESTINATION keras_fused/native/source)
  install(DIRECTORY cc cmake DESTINATION keras_fused/native/source PATTERN __pycache__ EXCLUDE)
endif()

include(CheckLanguage)
check_language(CXX)
find_package(Python REQUIRED COMPONENTS Interpreter)
include(cmake/python.cmake)
python_facts(${Python_EXECUTABLE} _ python_headers)
if(NOT CMAKE_CXX_COMPILER OR NOT EXISTS ${python_headers}/Python.h OR NOT LINUX)
  message(WARNING "The kernels need Linux, a C++ compiler and Python's headers. "
                  "keras-fused is installed with its keras.ops reference alone.")
  return()
endif()
enable_language(CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_INSTALL_RPATH $ORIGIN)
find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} ${CCACHE})
endif()
# TensorFlow's wheels have this ABI of the standard library.
add_compile_definitions(_GLIBCXX_USE_CXX11_ABI=1)
# Other copies of the CUDA runtime, and of any static library, live in the process. Ours stay private.
add_link_options(LINKER:--exclude-libs,ALL)
# Error messages name source files, and must not carry this machine's folders into a wheel.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-ffile-prefix-map=${PROJECT_SOURCE_DIR}=.>)
include_directories(cc)

if(KF_PREBUILT)
  add_library(kernels SHARED IMPORTED)
  set_target_properties(kernels PROPERTIES IMPORTED_LOCATION ${KF_PREBUILT})
else()
  include(cmake/cuda.cmake)
  include(cmake/kernels.cmake)
endif()
include(cmake/bindings.cmake)
