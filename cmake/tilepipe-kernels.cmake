# A function keeps the policies of its definition, whatever the project that calls it has chosen.
cmake_policy(VERSION 3.22)

# tilepipe_add_kernels(<target> HEADER <file> KERNELS <type>... [ARCHITECTURES <arch>...] [PROBED])
#
# Compiles each kernel struct of the header with nvcc, and embeds its machine code and its PTX in the
# target, so that `load_kernel<type>(device)` works on a GPU and a `ptx:` device as well as on a
# `sim:` one. Without nvcc it adds nothing, and the program runs on the simulator. ARCHITECTURES are
# among sm_90a (the default), sm_100a and sm_120a. PROBED adds the builds that debug mode and tracing
# need. The target is a program, a shared library or an object library: a linker would drop the
# kernels from a static one.
#
# nvcc sees only the header, and makes only device code, so no inline function is ever linked in
# both its GPU and its simulator form.
function(tilepipe_add_kernels target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "PROBED" "HEADER" "KERNELS;ARCHITECTURES")
  if(NOT arg_HEADER OR NOT arg_KERNELS OR arg_UNPARSED_ARGUMENTS OR arg_KEYWORDS_MISSING_VALUES)
    message(FATAL_ERROR "tilepipe_add_kernels(${target}) needs HEADER <file> KERNELS <type>...")
  endif()
  if(NOT arg_ARCHITECTURES)
    set(arg_ARCHITECTURES sm_90a)
  endif()
  list(REMOVE_DUPLICATES arg_ARCHITECTURES)
  set(builds "")
  foreach(arch IN LISTS arg_ARCHITECTURES)
    if(NOT arch MATCHES "^sm_(90|100|120)a$")
      message(FATAL_ERROR "tilepipe_add_kernels: the architecture is '${arch}'; it must be sm_90a, sm_100a or sm_120a")
    endif()
    list(APPEND builds ${arch})
    if(arg_PROBED)
      list(APPEND builds ${arch}.probed)
    endif()
  endforeach()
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
  set(nvcc "${TILEPIPE_NVCC}" -std=c++20 --expt-relaxed-constexpr -ptx -lineinfo
      -ccbin "${CMAKE_CXX_COMPILER}" "$<$<BOOL:${folders}>:-I$<JOIN:${folders},$<SEMICOLON>-I>>"
      "$<$<BOOL:${defines}>:-D$<JOIN:${defines},$<SEMICOLON>-D>>")
  get_target_property(target_folder ${target} BINARY_DIR)
  foreach(kernel IN LISTS arg_KERNELS)
    string(MD5 id "${header} ${kernel} ${builds}")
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
const bool kRegistered = tilepipe::detail::register_code(typeid(@kernel@), kBuilds);
}
]])
    # nvcc escapes the spaces in the dependencies that it lists, but not in the name of their rule.
    string(REPLACE " " "\\ " rule "${stem}.inc")
    set(commands "")
    foreach(build IN LISTS builds)
      string(REPLACE ".probed" ";-DTILEPIPE_PROBE" flags "-arch=${build}")
      list(APPEND commands
           COMMAND ${nvcc} ${flags} -MD -MF "${stem}.d" -MT "${rule}" "${stem}.cu" -o "${stem}.${build}.ptx")
    endforeach()
    list(JOIN builds "," build_list)
    add_custom_command(
      OUTPUT "${stem}.inc"
      ${commands}
      COMMAND "${CMAKE_COMMAND}" "-DNVCC=${TILEPIPE_NVCC}" "-DHOST_COMPILER=${CMAKE_CXX_COMPILER}" "-DSTEM=${stem}"
              "-DBUILDS=${build_list}" "-DKERNEL=${kernel}" -P "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/embed-cubins.cmake"
      DEPENDS "${stem}.cu"
      DEPFILE "${stem}.d"
      COMMENT "Compiling ${kernel} for ${build_list}"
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
