# Builds jaxops._cuda. pip or `make kernels` provides nvcc and the headers (see pyproject.toml).
cmake_minimum_required(VERSION 3.25.2)
project(jaxops LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})

# Sets `result` to the folder of a Python package, which is located but not imported.
function(locate_package package result)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
      "from importlib.util import find_spec; print(find_spec('${package}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed ERROR_QUIET)
  if(failed)
    message(FATAL_ERROR "The build needs the Python package ${package}. Install the build "
      "requirements in pyproject.toml, or set JAXOPS_NO_CUDA=1 for a pure-Python install.")
  endif()
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()

locate_package(jaxlib jaxlib_dir)
locate_package(cutlass_library cutlass_dir)
locate_package(nanobind nanobind_dir)
find_package(nanobind CONFIG REQUIRED HINTS "${nanobind_dir}/cmake")

# What pip's nvcc builds needs driver 580. Under an older one, take the machine's own toolkit.
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  execute_process(COMMAND nvidia-smi --query-gpu=driver_version --format=csv,noheader
    OUTPUT_VARIABLE driver ERROR_QUIET)
  if(driver MATCHES "^([0-9]+)[.]" AND CMAKE_MATCH_1 LESS 580)
    find_program(own_nvcc nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
    if(own_nvcc)
      set(CMAKE_CUDA_COMPILER "${own_nvcc}")
    else()
      message(WARNING "This machine's NVIDIA driver is too old for CUDA 13. To run the kernels "
        "here, install a CUDA 12 toolkit and set CUDACXX to its nvcc.")
    endif()
  endif()
endif()
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  locate_package(nvidia.cu13 toolkit_dir)
  set(CMAKE_CUDA_COMPILER "${toolkit_dir}/bin/nvcc")
  # The wheels keep their libraries in lib, and nvcc searches lib64.
  string(APPEND CMAKE_CUDA_FLAGS " -L\"${toolkit_dir}/lib\"")
endif()
set(CMAKE_CUDA_ARCHITECTURES OFF)  # Chosen per file, below.
enable_language(CUDA)

# Handlers register themselves, so a new kernel file needs no entry here.
file(GLOB_RECURSE kernels CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}" cuda/*.cu)
foreach(kernel IN LISTS kernels)
  if(kernel MATCHES "/sm90/")
    # wgmma exists on this one architecture, so PTX would serve no other.
    set(targets "arch=compute_90a,code=sm_90a")
  else()
    # One pass to PTX, which is assembled for Ampere and Hopper and kept for later GPUs.
    set(targets "arch=compute_80,code=[sm_80,sm_90,compute_80]")
  endif()
  set_source_files_properties("${kernel}" PROPERTIES COMPILE_OPTIONS "--generate-code=${targets}")
endforeach()

nanobind_add_module(_cuda STABLE_ABI NOMINSIZE cuda/module.cc ${kernels})
target_include_directories(_cuda PRIVATE cuda cuda/include)
target_include_directories(_cuda SYSTEM PRIVATE
  "${jaxlib_dir}/include" "${cutlass_dir}/source/include" ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:-O3;--expt-relaxed-constexpr;-Xfatbin=-compress-all>")
# With a static runtime and no link to the driver, the module imports on a machine without a GPU.
set_target_properties(_cuda PROPERTIES
  CXX_STANDARD 20 CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY Static
  CUDA_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
target_link_options(_cuda PRIVATE "LINKER:--wrap=__cudaRegisterFunction")  # See module.cc.
# Off for users, whose nvcc may allocate registers otherwise than the pinned one.
option(JAXOPS_CHECK_SPILLS "Fail if a kernel of matrix products starts to spill registers" OFF)
if(JAXOPS_CHECK_SPILLS)
  set_target_properties(_cuda PROPERTIES
    CUDA_COMPILER_LAUNCHER "${Python_EXECUTABLE};${PROJECT_SOURCE_DIR}/cmake/check_spills.py")
endif()
install(TARGETS _cuda LIBRARY DESTINATION jaxops)
