# The adapter. On the stable ABI it needs only torch's headers and libtorch_cpu.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
    "import importlib.util; print(importlib.util.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_root OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
set(torch_version none)
if(torch_root)
  file(STRINGS ${torch_root}/version.py torch_version REGEX "^__version__")
  string(REGEX MATCH "[0-9]+\\.[0-9]+" torch_version "${torch_version}")
endif()
if(NOT torch_root OR torch_version VERSION_LESS 2.10)
  message(FATAL_ERROR "thinly needs torch 2.10 or later, but ${Python_EXECUTABLE} has "
    "${torch_version}: run `pip install --upgrade torch`")
endif()

thinly_sources(adapter_sources src/torch/*.cpp)
add_library(thinly_torch MODULE ${adapter_sources})
target_include_directories(thinly_torch PRIVATE src)
target_include_directories(thinly_torch SYSTEM PRIVATE ${torch_root}/include)
target_compile_definitions(thinly_torch PRIVATE TORCH_TARGET_VERSION=0x020A000000000000)
target_link_libraries(thinly_torch PRIVATE thinly ${torch_root}/lib/libtorch_cpu.so ${CMAKE_DL_LIBS})
# Keeps the static cudart from meeting torch's own.
target_link_options(thinly_torch PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS thinly_torch LIBRARY DESTINATION thinly)
