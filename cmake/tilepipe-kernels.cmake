# A function keeps the policies of its definition, whatever the project that calls it has chosen.
cmake_policy(VERSION 3.22)

# tilepipe_add_kernels(<target> HEADER <file> KERNELS <type>... [PROBED])
#
# Compiles each kernel struct of the header with nvcc, and embeds it in the target, so that
# `load_kernel<type>(device)` works on a GPU as well as on the simulator. Without nvcc it adds
# nothing, and the program runs on the simulator. PROBED adds the builds that debug mode and tracing
# need. The target is a program, a shared library or an object library: a linker would drop the
# kernels from a static one.
#
# nvcc sees only the header, and makes only device code, so no inline function is ever linked in
# both its GPU and its simulator form.
function(tilepipe_add_kernels target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "PROBED" "HEADER" "KERNELS")
  if(NOT arg_HEADER OR NOT arg_KERNELS OR arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "tilepipe_add_kernels(${target}) needs HEADER <file> KERNELS <type>...")
  endif()
  get_target_property(type ${target} TYPE)
  if(type STREQUAL "STATIC_LIBRARY")
    message(FATAL_ERROR "tilepipe_add_kernels: ${target} is a static library; make it an OBJECT library")
  endif()
  if(NOT TILEPIPE_NVCC)
    return()
  endif()

  get_filename_component(header "${arg_HEADER}" ABSOLUTE)
  set(folders "$<TARGET_PROPERTY:${target},INCLUDE_DIRECTORIES>")
  set(defines "$<TARGET_PROPERTY:${target},COMPILE_DEFINITIONS>")
  # The system's own folder must keep its place in the compiler's search.
  set(folders "$<FILTER:${folders},EXCLUDE,^/usr/include$>")
  set(nvcc "${TILEPIPE_NVCC}" -std=c++20 --expt-relaxed-constexpr -cubin -arch=sm_90a
      -ccbin "${CMAKE_CXX_COMPILER}" "$<$<BOOL:${folders}>:-I$<JOIN:${folders},$<SEMICOLON>-I>>"
      "$<$<BOOL:${defines}>:-D$<JOIN:${defines},$<SEMICOLON>-D>>")
  get_target_property(target_folder ${target} BINARY_DIR)
  foreach(kernel IN LISTS arg_KERNELS)
    string(MD5 id "${header} ${kernel} ${arg_PROBED}")
    set(stem "${CMAKE_CURRENT_BINARY_DIR}/${target}.kernels/${id}")
    file(CONFIGURE OUTPUT "${stem}.cu" @ONLY CONTENT [[
#include "@header@"
#include <tilepipe/runtime/isa/entry.h>
TILEPIPE_EXPORT_KERNEL(@kernel@)
]])
    file(CONFIGURE OUTPUT "${stem}.cc" @ONLY CONTENT [[
#include "@header@"
#include <tilepipe/runtime/device/kernel.h>
namespace {
#include "@id@.inc"
const bool kRegistered = tilepipe::detail::register_cubins(typeid(@kernel@), kPlain, kProbed);
}
]])
    set(probed "")
    if(arg_PROBED)
      set(probed COMMAND ${nvcc} -DTILEPIPE_PROBE "${stem}.cu" -o "${stem}.probed.cubin")
    endif()
    # nvcc escapes the spaces in the dependencies that it lists, but not in the name of their rule.
    string(REPLACE " " "\\ " rule "${stem}.inc")
    add_custom_command(
      OUTPUT "${stem}.inc"
      COMMAND ${nvcc} -MD -MF "${stem}.d" -MT "${rule}" "${stem}.cu" -o "${stem}.cubin"
      ${probed}
      COMMAND "${CMAKE_COMMAND}" "-DSTEM=${stem}" -P "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/embed-cubins.cmake"
      DEPENDS "${stem}.cu"
      DEPFILE "${stem}.d"
      COMMENT "Compiling ${kernel} for sm_90a"
      COMMAND_EXPAND_LISTS VERBATIM)
    if(target_folder STREQUAL CMAKE_CURRENT_BINARY_DIR)
      target_sources(${target} PRIVATE "${stem}.cc" "${stem}.inc")
    else()
      # A custom command runs only for targets of its own directory.
      add_custom_target(${target}_${id} DEPENDS "${stem}.inc")
      add_dependencies(${target} ${target}_${id})
      target_sources(${target} PRIVATE "${stem}.cc")
    endif()
  endforeach()
endfunction()
