# AddressSanitizer, UBSan and libstdc++'s assertions, for all host code.
set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${sanitizers};-Og;-g1;-fno-omit-frame-pointer>")
add_compile_definitions(_GLIBCXX_ASSERTIONS)
add_link_options(${sanitizers})
