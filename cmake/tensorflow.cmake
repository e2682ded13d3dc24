# Finds the TensorFlow of the building Python, and defines the target `tensorflow` to link against.
execute_process(
  COMMAND ${CMAKE_COMMAND} -E env TF_CPP_MIN_LOG_LEVEL=3 ${Python_EXECUTABLE} -c
          "import tensorflow as tf; s = tf.sysconfig; print(tf.__version__, s.CXX11_ABI_FLAG, s.get_include(), s.get_lib(), sep=';', end='')"
  OUTPUT_VARIABLE facts
  COMMAND_ERROR_IS_FATAL ANY)
list(POP_FRONT facts TF_VERSION TF_CXX11_ABI TF_INCLUDE TF_LIB)

add_compile_definitions(_GLIBCXX_USE_CXX11_ABI=${TF_CXX11_ABI})

add_library(tensorflow INTERFACE)
target_include_directories(
  tensorflow SYSTEM INTERFACE ${TF_INCLUDE} ${TF_INCLUDE}/external/highwayhash
                              ${TF_INCLUDE}/external/farmhash_archive/src)
target_compile_definitions(tensorflow INTERFACE NDEBUG EIGEN_MAX_ALIGN_BYTES=64)
target_link_directories(tensorflow INTERFACE ${TF_LIB})
target_link_libraries(tensorflow INTERFACE -l:libtensorflow_framework.so.2 -l:libtensorflow_cc.so.2)
