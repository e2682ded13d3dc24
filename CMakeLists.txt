cmake_minimum_required(VERSION 3.26)
project(keras_fused LANGUAGES NONE)

set(KF_DESTINATION keras_fused/native/lib CACHE STRING "Where the compiled code is installed")

# The wheel carries its sources, for `python -m keras_fused build`.
if(SKBUILD)
  install(FILES CMakeLists.txt DESTINATION keras_fused/native/source)
  install(DIRECTORY cc cmake DESTINATION keras_fused/native/source)
endif()

include(CheckLanguage)
check_language(CXX)
find_package(Python REQUIRED COMPONENTS Interpreter)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
  find_package(Python COMPONENTS Interpreter Development.Module)
endif()
if(NOT CMAKE_CXX_COMPILER OR NOT Python_Development.Module_FOUND OR NOT LINUX)
  message(WARNING "The kernels need Linux, a C++ compiler and Python's headers. "
                  "keras-fused is installed with its keras.ops reference alone.")
  return()
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_INSTALL_RPATH $ORIGIN)
find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} ${CCACHE})
endif()

include(cmake/tensorflow.cmake)
include(cmake/jax.cmake)
include(cmake/cuda.cmake)

# Error messages name source files, and must not carry this machine's folders into a wheel.
cmake_path(GET TF_LIB PARENT_PATH packages)
foreach(folder ${PROJECT_SOURCE_DIR} ${PROJECT_BINARY_DIR} ${packages})
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-ffile-prefix-map=${folder}=.>)
endforeach()
add_subdirectory(cc)

configure_file(cmake/build.json.in build.json)
install(FILES ${PROJECT_BINARY_DIR}/build.json DESTINATION ${KF_DESTINATION})
