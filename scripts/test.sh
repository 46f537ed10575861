#!/usr/bin/env bash
# Set everything up and run the tests. Arguments go to pytest, with paths relative to the repository.
set -euo pipefail
source "$(dirname "$0")/_setup.sh"

# An existing Python needs only the first: tests that need one of the others are skipped.
set_up pytest playwright scikit-image huggingface_hub gguf==0.19.0
cd "$root"
# The tests run several processes that use torch, whose idle threads would otherwise spin.
export OMP_WAIT_POLICY=${OMP_WAIT_POLICY:-PASSIVE}
exec "$python" -m pytest "$@"
