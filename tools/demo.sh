#!/usr/bin/env bash
# Install Hybrid if need be, solve a placement for the default model, and generate from it.
set -euo pipefail
cd "$(dirname "$0")/.."

tools/install.sh
.venv/bin/hybrid split --vram-budget 7G
.venv/bin/hybrid run --seed 0 --temp 0 </dev/null
