#!/usr/bin/env bash
# Creates the work pool and the deployments on the server at PREFECT_API_URL. It can be repeated.
set -euo pipefail
: "${RELIGHT_STORAGE:?set it to a storage that every node sees, such as s3://bucket/runs}"

prefect work-pool inspect relight >/dev/null 2>&1 || prefect work-pool create relight --type process
prefect --no-prompt deploy --all --prefect-file "$(dirname "$0")/prefect.yaml"
