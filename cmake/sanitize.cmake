# AddressSanitizer, UBSan and libstdc++'s assertions, for all host code.
# The three checks that are left out cost a quarter of the build. AddressSanitizer stops at a null
# or overrun pointer anyway, and the core has no class hierarchy.
set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize=null,object-size,vptr
  -fno-sanitize-recover=all)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${sanitizers};-Og;-g1;-fno-omit-frame-pointer>")
add_compile_definitions(_GLIBCXX_ASSERTIONS)
add_link_options(${sanitizers})
