#!/bin/bash
# Run the sweep and keep its log: `bash sweep.sh OUTPUT`.
set -euo pipefail
cd "$(dirname "$0")"
export TUNE_GLOBAL_CHECKPOINT_S=1 SWEEP_EPOCHS=20
python sweep.py "$1" 2>&1 | tee -a "$1/sweep.log"
