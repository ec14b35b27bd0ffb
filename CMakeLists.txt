cmake_minimum_required(VERSION 3.21...4.0)
project(paceline VERSION 0.1.0 LANGUAGES CXX)

option(PACELINE_WERROR "Treat compiler warnings as errors" OFF)
option(PACELINE_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()

function(paceline_configure target)
  target_compile_features(${target} PUBLIC cxx_std_17)
  target_include_directories(${target} PRIVATE cpp/src)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_EXTENSIONS OFF
                                             CXX_VISIBILITY_PRESET hidden)
  if(MSVC)
    target_compile_options(${target} PRIVATE /W3 /fp:precise /utf-8 $<$<BOOL:${PACELINE_WERROR}>:/WX>)
  else()
    # No fused multiply-add, so that scalar and vector code round alike. The next two flags let
    # loops vectorise, and change no result. GCC's packing of scalar code slows the detectors.
    target_compile_options(${target} PRIVATE -ffp-contract=off -fno-math-errno -fno-trapping-math
      $<$<CXX_COMPILER_ID:GNU>:-fno-tree-slp-vectorize>
      -Wall -Wextra -Wshadow -Wconversion $<$<BOOL:${PACELINE_WERROR}>:-Werror>)
  endif()
  if(PACELINE_SANITIZE)
    set(sanitize -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
    target_compile_options(${target} PRIVATE ${sanitize} -D_GLIBCXX_ASSERTIONS)
    target_link_options(${target} PUBLIC ${sanitize})
  endif()
endfunction()

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS cpp/src/*.cpp)
add_library(paceline STATIC ${core_sources})
add_library(paceline::paceline ALIAS paceline)
paceline_configure(paceline)
target_precompile_headers(paceline PRIVATE <algorithm> <cmath> <functional> <memory> <optional>
                                           <string> <variant> <vector>)
target_include_directories(paceline PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/cpp/include>
                                           $<INSTALL_INTERFACE:include>)

if(SKBUILD AND PROJECT_IS_TOP_LEVEL)
  set(PYBIND11_FINDPYTHON ON)
  find_package(pybind11 CONFIG REQUIRED)
  file(GLOB binding_sources CONFIGURE_DEPENDS cpp/bindings/*.cpp)
  pybind11_add_module(_core NO_EXTRAS ${binding_sources})
  paceline_configure(_core)
  # pybind11's headers take most of the compile time, so they are compiled once.
  set_target_properties(_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  # One unit has more sections than a Windows object file holds by default.
  target_compile_options(_core PRIVATE $<$<BOOL:${MSVC}>:/bigobj> $<$<BOOL:${MINGW}>:-Wa,-mbig-obj>)
  # Python would not find MinGW's own libraries when it loads the module.
  target_link_options(_core PRIVATE $<$<BOOL:${MINGW}>:-static>)
  target_link_libraries(_core PRIVATE paceline)
  target_compile_definitions(_core PRIVATE PACELINE_VERSION="${PROJECT_VERSION}")

  # Link-time optimisation lets a per-step call inline the core. MinGW's linker cannot read it from
  # a big object file.
  include(CheckIPOSupported)
  check_ipo_supported(RESULT has_lto)
  if(has_lto AND NOT (MINGW OR PACELINE_SANITIZE OR DEFINED CMAKE_INTERPROCEDURAL_OPTIMIZATION))
    set_target_properties(paceline _core PROPERTIES INTERPROCEDURAL_OPTIMIZATION ON)
  endif()
  install(TARGETS _core LIBRARY DESTINATION paceline)
  set(not_in_wheels EXCLUDE_FROM_ALL)
endif()

include(GNUInstallDirs)
install(TARGETS paceline EXPORT paceline COMPONENT core ${not_in_wheels})
install(DIRECTORY cpp/include/ DESTINATION include COMPONENT core ${not_in_wheels})
install(EXPORT paceline FILE paceline-config.cmake NAMESPACE paceline::
        DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/paceline COMPONENT core ${not_in_wheels})
