# The binding of the Python package. A wheel's build adds this folder; check.sh builds it alone, into
# the package's source.
cmake_minimum_required(VERSION 3.22)
project(tilepipe_binding LANGUAGES CXX)

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(COMMAND "${Python_EXECUTABLE}" -m tvm_ffi.config --cmakedir COMMAND_ERROR_IS_FATAL ANY
                OUTPUT_VARIABLE tvm_ffi_DIR OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(tvm_ffi CONFIG REQUIRED)

find_path(TILEPIPE_C_HEADER_DIR tilepipe.h PATHS ../../ops/capi ../ops/capi NO_DEFAULT_PATH REQUIRED)
add_library(tilepipe_binding MODULE binding.cc)
target_include_directories(tilepipe_binding PRIVATE "${TILEPIPE_C_HEADER_DIR}")
target_compile_options(tilepipe_binding PRIVATE -Wall -Wextra -Wshadow -Wconversion
                       $<$<BOOL:${TILEPIPE_WERROR}>:-Werror>)
# Python has loaded libtvm_ffi.so by the time that it opens this.
target_link_libraries(tilepipe_binding PRIVATE tvm_ffi::shared)
set_target_properties(tilepipe_binding PROPERTIES CXX_VISIBILITY_PRESET hidden)
install(TARGETS tilepipe_binding LIBRARY DESTINATION tilepipe/lib COMPONENT python)
