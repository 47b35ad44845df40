#!/usr/bin/env bash
# Records the problems that a swapped Llama runs, tunes them, and runs the step again. Arguments go to decode.py.
# Writes llama.yaml and tables/ in the working directory.
set -euo pipefail
decode=$(dirname "$0")/decode.py

KERNELCTL_RECORD=llama.yaml python "$decode" "$@"
kernelctl tune llama.yaml --tables tables --budget 25s
KERNELCTL_TABLES=tables python "$decode" "$@"
