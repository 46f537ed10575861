#!/usr/bin/env bash
# Set everything up and run the demo. `scripts/demo.sh --help` lists its options.
set -euo pipefail
source "$(dirname "$0")/_setup.sh"

given_comfyui=${COMFYUI_PATH:-}
set_up
if [ -z "$given_comfyui" ]; then
  echo "COMFYUI_PATH is not set, so this uses a test copy of ComfyUI 0.30."
fi
exec "$python" "$root/scripts/demo.py" "$@"
