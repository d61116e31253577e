#!/usr/bin/env bash
# Installs the last commit in every way that a user might, outside the checkout.
#
# Usage: check-install.sh FOLDER [STEP...]
# The steps, by default all of them, need about 50 core-minutes and 40 GB in FOLDER:
#   build      makes the sdist, and from it the wheel, with the GPU kernels if there is an nvcc
#   newest     runs the demo and the Python tests from that wheel, under the newest torch
#   oldest     the same under torch 2.10 and OLDEST_PYTHON (by default python3.10)
#   too_old    expects torch 2.9 to be refused, both by the build and by that wheel
#   from_git   installs from a git URL, for the CPU only, and runs the demo
#   no_nvcc    runs `make demo` and `make test` in a clone that cannot see the CUDA toolkit
# An environment that is already in FOLDER is used again, but thinly is always installed afresh.
set -euo pipefail

repository=$(cd "$(dirname "$0")/.." && pwd)
commit=$(git -C "$repository" rev-parse HEAD)
mkdir -p "${1:?name a folder outside the checkout}"
cd "$1"
shift
unset PYTHONPATH
# The tests' workers share cores, so their idle threads must not spin.
export OMP_WAIT_POLICY=passive

environment() { # NAME [PYTHON]
  [ -d "$1" ] || "${2:-${PYTHON:-python3}}" -m venv "$1"
  "$1/bin/pip" uninstall --quiet --yes thinly 2>/dev/null
}

clone() { # NAME
  rm -rf "$1"
  git clone --quiet "$repository" "$1"
}

demo() { # ENVIRONMENT
  rm -f thinly-demo.png
  "$1/bin/thinly" demo --steps 40
  test -s thinly-demo.png
}

refused() { # COMMAND...
  if "$@" >refusal.log 2>&1 || ! tr -s ' \n' ' ' <refusal.log | grep -q 'needs torch 2.10'; then
    cat refusal.log
    echo "Expected a refusal of the old torch from: $*" >&2
    return 1
  fi
}

demo_and_tests() { # ENVIRONMENT [REQUIREMENT...]
  local wheel=(dist/*.whl)
  # The demo comes first, to show that it needs nothing from the extras.
  "$1/bin/pip" install --quiet "${wheel[0]}" "${@:2}"
  demo "$1"
  "$1/bin/pip" install --quiet "${wheel[0]}[test]" "${@:2}"
  "$1/bin/python" -c 'import sys, torch; print("Python", sys.version, "torch", torch.__version__)'
  (cd unpacked && "../$1/bin/python" -m pytest -q -n 2)
}

build() {
  environment tools
  tools/bin/pip install --quiet build scikit-build-core twine
  clone source
  rm -rf dist unpacked
  tools/bin/python -m build --sdist --no-isolation --skip-dependency-check --outdir dist source
  # pip would otherwise hand back the wheel of an earlier sdist of the same name.
  tools/bin/pip wheel --no-cache-dir --no-deps --wheel-dir dist dist/*.tar.gz
  tools/bin/twine check --strict dist/*
  mkdir unpacked
  tar -xf dist/*.tar.gz -C unpacked --strip-components=1
  tools/bin/python - dist/*.whl <<'END'
import sys, zipfile
names = zipfile.ZipFile(sys.argv[1]).namelist()
others = {name for name in names if not name.endswith(".py") and ".dist-info/" not in name}
assert others == {"thinly/libthinly_torch.so", "thinly/py.typed"}, others
assert any(name.endswith("/LICENSE") for name in names)
END
}

newest() {
  environment newest
  demo_and_tests newest
}

oldest() {
  environment oldest "${OLDEST_PYTHON:-python3.10}"
  demo_and_tests oldest 'torch==2.10.*'
}

too_old() {
  environment too_old
  too_old/bin/pip install --quiet 'torch==2.9.*' scikit-build-core
  refused too_old/bin/pip install --no-cache-dir --no-build-isolation --no-deps dist/*.tar.gz
  too_old/bin/pip install --quiet --no-deps dist/*.whl
  refused too_old/bin/python -c 'import thinly'
  refused too_old/bin/thinly demo
}

from_git() {
  environment from_git
  THINLY_CUDA=OFF from_git/bin/pip install --quiet "git+file://$repository@$commit"
  demo from_git
  if from_git/bin/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    from_git/bin/python "$repository/scripts/check_cpu_only.py"
  fi
}

no_nvcc() {
  clone no_nvcc
  # Each toolkit and each other nvcc is covered, in a mount namespace that only these commands see.
  unshare --map-root-user --mount bash -euc '
    for toolkit in /usr/local/cuda*/; do
      [ ! -d "$toolkit" ] || mount -t tmpfs none "$toolkit"
    done
    for nvcc in $(type -aP nvcc); do mount --bind /dev/null "$nvcc"; done
    make -C no_nvcc demo test'
  grep 'nvcc was not found' no_nvcc/build/editable/notice.txt
}

[ $# -gt 0 ] || set -- build newest oldest too_old from_git no_nvcc
for step in "$@"; do
  echo "== $step"
  "$step"
done
echo "Passed: $*"
