#!/usr/bin/env bash
# Usage: check_symbols.sh INSTRUCTION_SET OBJECT...
# Fails if the objects define a function that the linker could hand to another instruction set.
set -euo pipefail
symbols=$(nm --demangle --defined-only --extern-only "${@:2}")
! grep -E '^[0-9a-f]+ [TW] ' <<<"$symbols" | grep -vE "thinly::cpu::$1::|__clang_call_terminate"
