# Sourced by demo.sh and test.sh. `set_up [package...]` exports COMFYUI_PATH and sets $python to an
# interpreter that can run that ComfyUI and import the packages. It installs only into a virtual
# environment of its own, never into one of yours.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

can_import() {
  "$1" -c 'import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1:])))' \
    "${@:2}" 2>/dev/null
}

set_up() {
  if [ -n "${PYTHON:-}" ]; then
    python=$PYTHON
  elif [ -n "${COMFYUI_PATH:-}" ]; then
    for python in "$COMFYUI_PATH"/{.venv,venv}/bin/python python3 ""; do
      if can_import "$python" torch comfy_kitchen "${@:1:1}"; then break; fi
    done
  else
    python=""
  fi

  local venv=""
  if [ -z "$python" ]; then
    venv=${HALO_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/comfyui-halo}/venv
    python=$venv/bin/python
    if ! can_import "$python" pip; then
      python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
        { echo "Halo needs python3 to be Python 3.10 or later." >&2; exit 1; }
      echo "Creating a Python environment in $venv" >&2
      python3 -m venv "$venv"
    fi
  fi

  # -I keeps the script's folder, which has a server.py of its own, off the import path.
  COMFYUI_PATH=$("$python" -I "$root/tests/support/halo_support/host.py")
  export COMFYUI_PATH

  if [ -n "$venv" ]; then
    # The stock templates are 440 MB of media that nothing here uses.
    { grep -v '^comfyui-workflow-templates' "$COMFYUI_PATH/requirements.txt"; printf '%s\n' "$@"; } \
      >"$venv/wanted.txt"
    touch "$venv/installed.txt"
    if grep -qvxFf "$venv/installed.txt" "$venv/wanted.txt"; then
      echo "Installing ComfyUI's requirements, torch among them. This takes minutes, once." >&2
      "$python" -m pip install --quiet --disable-pip-version-check -r "$venv/wanted.txt"
      cp "$venv/wanted.txt" "$venv/installed.txt"
    fi
  fi
}
