# Questions to a Python interpreter.

# Sets the two variables to an interpreter's ABI tag and to the folder of its headers.
function(python_facts python abi_variable headers_variable)
  execute_process(
    COMMAND ${python} -I -c
            "import sysconfig as s; print(s.get_config_var('SOABI'), s.get_path('include'), sep=';', end='')"
    OUTPUT_VARIABLE facts
    COMMAND_ERROR_IS_FATAL ANY)
  list(POP_FRONT facts ${abi_variable} ${headers_variable})
  return(PROPAGATE ${abi_variable} ${headers_variable})
endfunction()

# Sets `result` to a path in a distribution of the building Python, or to nothing without that one.
function(installed_path result distribution path)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "from importlib.metadata import distribution as d; print(d('${distribution}').locate_file('${path}'), end='')"
    OUTPUT_VARIABLE ${result}
    ERROR_QUIET)
  return(PROPAGATE ${result})
endfunction()
