#!/usr/bin/env bash
# Install Hybrid if need be, and run its tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

tools/install.sh test
exec .venv/bin/pytest --quiet --numprocesses auto --maxprocesses 4 --dist loadfile "$@"
