#!/usr/bin/env bash
# Build sentiment.c into the current folder, and try it:
#
#   python tutorials/c/export.py && tutorials/c/build.sh && ./sentiment sentiment.tar vocabulary.txt "What a joy!"
#
# Python only finds DLPack's header, which comes with TVM. Where it is elsewhere, name its folder with DLPACK.
set -euo pipefail
here=$(dirname "$0")
api=$here/../../bridge/runtime/c/api
dlpack=${DLPACK:-$("${PYTHON:-python}" -m tvm_ffi.config --dlpack-includedir)}

"${CC:-cc}" -O2 "$here/sentiment.c" "$api"/*.c -I"$api" -I"$dlpack" -o sentiment -lcrypto -lpthread -ldl
