# A project outside tilepipe, which run.sh builds against a git URL and against the package.
cmake_minimum_required(VERSION 3.22)
project(outside LANGUAGES CXX)

set(TILEPIPE_URL "" CACHE STRING "A git URL to fetch tilepipe from, in place of an installed package")
if(TILEPIPE_URL)
  include(FetchContent)
  FetchContent_Declare(tilepipe GIT_REPOSITORY "${TILEPIPE_URL}" GIT_TAG main)
  FetchContent_MakeAvailable(tilepipe)
else()
  find_package(tilepipe 0.1 REQUIRED)
endif()

foreach(setting BUILD_TYPE CXX_EXTENSIONS CXX_STANDARD POSITION_INDEPENDENT_CODE RUNTIME_OUTPUT_DIRECTORY)
  if(NOT "${CMAKE_${setting}}" STREQUAL "")
    message(FATAL_ERROR "CMAKE_${setting} leaked into this project")
  endif()
endforeach()

add_executable(main_job main_job.cc)
target_link_libraries(main_job PRIVATE tilepipe::ops)

add_executable(own_kernel own_kernel.cc)
target_link_libraries(own_kernel PRIVATE tilepipe::pipeline)
add_subdirectory(kernel)

find_package(CUDAToolkit 12.8 QUIET)
if(CUDAToolkit_FOUND)
  add_executable(cuda_application cuda_application.cc)
  target_link_libraries(cuda_application PRIVATE tilepipe::ops CUDA::cudart_static)
endif()

if(TARGET tilepipe::command)
  add_custom_target(command_version COMMAND tilepipe::command --version VERBATIM)
endif()
