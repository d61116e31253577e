find_package(GTest REQUIRED)
thinly_sources(test_sources tests/cpp/*_test.cpp)
if(with_cuda)
  list(FILTER test_sources EXCLUDE REGEX "/cpu_only_test\\.cpp$")
endif()
add_executable(thinly_tests ${test_sources})
target_include_directories(thinly_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(thinly_tests PRIVATE thinly_checkpoint GTest::gtest_main)
# The tests' own code takes longer to build than to run. clang-tidy cannot read g++'s precompiled
# headers, but never sees the sanitized build.
if(THINLY_SANITIZE)
  target_precompile_headers(thinly_tests PRIVATE <gtest/gtest.h> <algorithm> <cmath> <random>)
else()
  target_compile_options(thinly_tests PRIVATE -O1)
endif()
set_source_files_properties(checkpoint_test.cpp checkpoint_fuzz_test.cpp PROPERTIES
  COMPILE_DEFINITIONS THINLY_TEST_DATA="${PROJECT_SOURCE_DIR}/tests/python/data")
add_test(NAME core COMMAND thinly_tests)
add_test(NAME architectures
  COMMAND ${CMAKE_COMMAND} -P ${CMAKE_CURRENT_SOURCE_DIR}/architectures_test.cmake)

foreach(set avx2 avx512)
  if(TARGET thinly_${set})
    add_test(NAME ${set}_shares_no_code COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check_symbols.sh
      ${set} $<TARGET_OBJECTS:thinly_${set}> COMMAND_EXPAND_LISTS)
  endif()
endforeach()
