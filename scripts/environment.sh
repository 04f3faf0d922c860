# Sourced by the other scripts. They run from the repository's root, and keep their environments there.
# PYTHON names the interpreter to build environments from; VENV moves the main environment.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

PYTHON=${PYTHON:-python3}
VENV=${VENV:-.venv}
TORCH=${TORCH:-torch==2.13.0}

# provide FOLDER PIP_ARGUMENT...: make the environment if it is missing, and install into it
# unless the same request has succeeded there since pyproject.toml last changed.
provide() {
    local folder=$1 stamp
    shift
    stamp=$folder/.provided-$({ echo "$PWD $*"; cat pyproject.toml; } | cksum | cut -d' ' -f1)
    [ ! -e "$stamp" ] || return 0
    if [ ! -x "$folder/bin/pip" ]; then
        "$PYTHON" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
            echo "Python 3.11 or later is needed. Name one with PYTHON=/path/to/python3.11." >&2
            exit 1
        }
        "$PYTHON" -m venv "$folder"
    fi
    echo "Installing into $folder: $*" >&2
    "$folder/bin/python" -m pip install --quiet --disable-pip-version-check "$@"
    touch "$stamp"
}

# use_project [EXTRAS]: install the project, as in `use_project "[test]"`, and put its programs on PATH.
use_project() {
    provide "$VENV" "$TORCH" --editable ".${1:-}"
    PATH=$(cd "$VENV/bin" && pwd):$PATH
}
