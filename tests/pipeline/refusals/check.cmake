# Compiles SOURCE with the macro MISTAKE. The compiler must fail, and its first error must give
# SENTENCE, since that is the one which a user reads. With no SENTENCE it must succeed.
set(ENV{LC_ALL} C)
execute_process(
  COMMAND "${COMPILER}" -std=c++20 -fsyntax-only ${FIRST_ERROR_ONLY} "-I${INCLUDE}" "-D${MISTAKE}"
          -x c++ "${SOURCE}"
  RESULT_VARIABLE result OUTPUT_VARIABLE log ERROR_VARIABLE log)
if(NOT SENTENCE)
  if(NOT result EQUAL 0)
    message(FATAL_ERROR "The kernel must compile without its mistakes:\n${log}")
  endif()
elseif(result EQUAL 0)
  message(FATAL_ERROR "${MISTAKE} compiles, and must not")
elseif(NOT log MATCHES "${SENTENCE}")
  message(FATAL_ERROR "${MISTAKE} is refused, but not with '${SENTENCE}':\n${log}")
endif()
