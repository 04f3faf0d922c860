#!/usr/bin/env bash
# Build run_model.cc and run an artifact with it, in the current folder:
#
#   tutorials/cpp/run.sh model.tar input.bin output.bin 1 900 256
#
# Python only finds TVM's headers and libraries. The program needs libtvm_runtime.so and libtvm_ffi.so.
set -euo pipefail
artifact=$1
shift

package() {
    "${PYTHON:-python}" -c "import importlib.util as u; print(u.find_spec('$1').submodule_search_locations[0])"
}
tvm=$(package tvm)
ffi=$(package tvm_ffi)

# The runtime registers its functions when it loads, so it must be linked though no symbol of it is named.
"${CXX:-g++}" -std=c++17 "$(dirname "$0")/run_model.cc" -o run_model \
    -I"$ffi/include" -L"$tvm/lib" -L"$ffi/lib" \
    -Wl,--no-as-needed -ltvm_runtime -ltvm_ffi -Wl,-rpath,"$tvm/lib:$ffi/lib"

tar -xf "$artifact" manifest.json model.so SHA256SUMS
sha256sum --check --quiet SHA256SUMS
./run_model model.so "$@"
