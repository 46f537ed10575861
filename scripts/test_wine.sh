#!/usr/bin/env bash
# Run the tests on Windows' Python under wine. Arguments go to pytest.
# Needs micromamba, and Debian's wine, wine64 and binutils-mingw-w64-x86-64.
set -euo pipefail
cd "$(dirname "$0")/.."

for program in wine x86_64-w64-mingw32-ld micromamba python3; do
  command -v "$program" >/dev/null || { echo "Install $program first." >&2; exit 1; }
done

folder=${HALO_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/comfyui-halo}/wine
version=3.13
comfyui=$(python3 -I tests/support/halo_support/host.py)
export WINEPREFIX=$folder/prefix WINEDEBUG=-all
# Python brings Microsoft's runtimes. With wine's own, numpy lacks functions and torch crashes.
runtimes=ucrtbase,vcruntime140,vcruntime140_1,msvcp140,msvcp140_1,msvcp140_2,msvcp140_atomic_wait
# Wine's WMI aborts Python's `platform` module, and its debugger would hang a crashed run.
export WINEDLLOVERRIDES="$runtimes,vcomp140,concrt140=n,b;wbemprox,winedbg.exe=d"
# Torch's OpenMP would ask about NUMA nodes, which wine cannot answer.
export KMP_AFFINITY=disabled

create() {
  micromamba create --yes --quiet --override-channels --channel conda-forge --prefix "$@"
}

# The stock templates are 440 MB of media that nothing here uses.
wanted=$(grep -v '^comfyui-workflow-templates' "$comfyui/requirements.txt"; echo pytest)
if [ "$wanted" != "$(cat "$folder/installed.txt" 2>/dev/null)" ]; then
  echo "Installing Windows' Python and ComfyUI's requirements in $folder" >&2
  create "$folder/python" --platform win-64 "python=$version"
  # pip would choose dependencies for the system that it runs on.
  create "$folder/uv" uv
  "$folder/uv/bin/uv" pip install --quiet --system-certs --python python3 \
    --python-platform windows --python-version "$version" --only-binary :all: \
    --target "$folder/python/Lib/site-packages" --requirements - <<<"$wanted"
  wine winecfg -v win10
  # Rust's extensions take random bytes from a library that wine 8 lacks. This one only forwards.
  echo 'EXPORTS ProcessPrng = advapi32.SystemFunction036' >"$folder/random.def"
  x86_64-w64-mingw32-ld --shared --entry 0 "$folder/random.def" \
    -o "$folder/python/bcryptprimitives.dll"
  # Nor has it CopyFile2, without which shutil copies by itself.
  echo 'import _winapi; del _winapi.CopyFile2' >"$folder/python/Lib/site-packages/wine.pth"
  echo "$wanted" >"$folder/installed.txt"
fi

COMFYUI_PATH=$(winepath --windows "$comfyui")
WINEPATH=$(winepath --windows "$folder/python/Library/bin")
export COMFYUI_PATH WINEPATH OMP_WAIT_POLICY=${OMP_WAIT_POLICY:-PASSIVE}
# Under wine, Python cannot start with a file as one of its standard streams.
: | wine "$folder/python/python.exe" -m pytest "$@" 2>&1 | cat
