# For add_subdirectory and FetchContent. Cargo builds the library, in CMake's build tree.
#
#   pubsub::pubsub          static, or shared if BUILD_SHARED_LIBS or PUBSUB_SHARED says so
#   pubsub::pubsub_static   static

cmake_minimum_required(VERSION 3.15...3.25)

file(STRINGS "${CMAKE_CURRENT_LIST_DIR}/Cargo.toml" version REGEX "^version = " LIMIT_COUNT 1)
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version}")
project(pubsub VERSION ${version} LANGUAGES NONE)

set(PUBSUB_SHARED "" CACHE STRING "Whether pubsub::pubsub is the shared library; empty follows BUILD_SHARED_LIBS")
set(PUBSUB_FEATURES "ipc,redis,server" CACHE STRING "Cargo's features; with none, brokers are only embedded")
set(PUBSUB_PROFILE release CACHE STRING "Cargo's profile: release or dev")

find_program(PUBSUB_CARGO cargo HINTS "$ENV{CARGO_HOME}/bin" "$ENV{HOME}/.cargo/bin")
if(NOT PUBSUB_CARGO)
  message(FATAL_ERROR "libpubsub is built with Rust, but cargo was not found. Install it, or set PUBSUB_CARGO.")
endif()

string(REPLACE ";" "," features "${PUBSUB_FEATURES}")
string(REGEX REPLACE "^dev$" debug profile_dir "${PUBSUB_PROFILE}")
set(cargo_dir "${CMAKE_CURRENT_BINARY_DIR}/cargo")
set(lib_dir "${CMAKE_CURRENT_BINARY_DIR}/lib")
if(APPLE)
  set(shared libpubsub.dylib)
  set(soname libpubsub.${PROJECT_VERSION_MAJOR}.dylib)
  set(loader_name @rpath/${soname})
  set(static_libs iconv -Wl,-framework,Security -Wl,-framework,CoreFoundation)
  set(static_options "")
else()
  set(shared libpubsub.so)
  set(soname libpubsub.so.${PROJECT_VERSION_MAJOR})
  set(loader_name ${soname})
  set(static_libs pthread dl m rt util)
  # A shared object that embeds the library must stay mapped, as libpubsub.so does.
  set(static_options "LINKER:-z,nodelete")
endif()
file(MAKE_DIRECTORY "${lib_dir}")

# It runs on every build, because only Cargo knows what is stale. A library that is unchanged relinks nothing.
add_custom_target(pubsub_cargo
  COMMAND "${CMAKE_COMMAND}" -E env --unset=MAKEFLAGS --unset=MFLAGS --unset=CARGO_BUILD_TARGET
    "${PUBSUB_CARGO}" rustc --locked --lib --crate-type cdylib,staticlib
    --profile ${PUBSUB_PROFILE} "--features=${features}" --target-dir "${cargo_dir}"
  COMMAND "${CMAKE_COMMAND}" -E copy_if_different "${cargo_dir}/${profile_dir}/libpubsub.a" "${lib_dir}/libpubsub.a"
  COMMAND "${CMAKE_COMMAND}" -E copy_if_different "${cargo_dir}/${profile_dir}/${shared}" "${lib_dir}/${soname}"
  BYPRODUCTS "${lib_dir}/libpubsub.a" "${lib_dir}/${soname}"
  WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
  USES_TERMINAL VERBATIM)
if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  set_target_properties(pubsub_cargo PROPERTIES EXCLUDE_FROM_ALL OFF)
endif()

function(pubsub_library name kind)
  add_library(${name} ${kind} IMPORTED GLOBAL)
  add_dependencies(${name} pubsub_cargo)
  set_target_properties(${name} PROPERTIES INTERFACE_INCLUDE_DIRECTORIES "${CMAKE_CURRENT_SOURCE_DIR}/include")
  if(kind STREQUAL "SHARED")
    set_target_properties(${name} PROPERTIES IMPORTED_LOCATION "${lib_dir}/${soname}" IMPORTED_SONAME ${loader_name})
  else()
    set_target_properties(${name} PROPERTIES
      IMPORTED_LOCATION "${lib_dir}/libpubsub.a"
      INTERFACE_LINK_LIBRARIES "${static_libs}"
      INTERFACE_LINK_OPTIONS "${static_options}")
  endif()
endfunction()

pubsub_library(pubsub::pubsub_static STATIC)
if(PUBSUB_SHARED OR (PUBSUB_SHARED STREQUAL "" AND BUILD_SHARED_LIBS))
  pubsub_library(pubsub::pubsub SHARED)
else()
  pubsub_library(pubsub::pubsub STATIC)
endif()
