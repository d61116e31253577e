#!/bin/sh
# Fuzzes the core's validation of patterns with libFuzzer, under AddressSanitizer and UBSan.
# Usage: fuzz-patterns.sh [SECONDS [BUILD_FOLDER]]. It needs clang with its runtimes, and GoogleTest.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
build=${2:-$root/build/fuzz}
flags="-g1 -fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all"

CXX=clang++ cmake -S "$root" -B "$build" -G Ninja -DTHINLY_CUDA=OFF -DCMAKE_CXX_FLAGS="$flags"
cmake --build "$build"
clang++ -std=c++20 -O1 $flags -fsanitize=fuzzer -I"$root/include" -I"$root/src" \
  "$root/tests/cpp/pattern_fuzz_test.cpp" "$build/libthinly.a" -lgtest -o "$build/patterns"
mkdir -p "$build/corpus"
"$build/patterns" -max_total_time="${1:-600}" -max_len=48 -len_control=0 -timeout=10 \
  -print_final_stats=1 -artifact_prefix="$build/" "$build/corpus"
