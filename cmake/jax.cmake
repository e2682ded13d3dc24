# Sets FFI_INCLUDE to the FFI headers for JAX's handlers: jaxlib's, or without it TensorFlow's.
# A handler runs under every later FFI version, so the oldest jaxlib serves the most users.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "from importlib.metadata import distribution; print(distribution('jaxlib').locate_file('jaxlib/include'), end='')"
  OUTPUT_VARIABLE FFI_INCLUDE
  ERROR_QUIET)
if(NOT FFI_INCLUDE)
  set(FFI_INCLUDE ${TF_INCLUDE})
endif()
