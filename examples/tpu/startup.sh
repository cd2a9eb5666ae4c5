#!/bin/bash
# The start-up script of each host of the slice. Set these three to your own.
WHEEL=gs://my-bucket/raybootd-0.4.0-py3-none-any.whl
SECRET=raybootd-secret
HOSTS=4
set -euo pipefail

# Ray and Python must be the head's very versions.
gcloud storage cp "$WHEEL" /opt/
python3 -m venv /opt/raybootd
/opt/raybootd/bin/pip install "/opt/${WHEEL##*/}" 'jax[tpu]'

export RAYBOOTD_SECRET=$(gcloud secrets versions access latest --secret "$SECRET")
# A rank of its own lets the host of a recreated slice take its forerunner's place.
worker=$(curl -fsS -H Metadata-Flavor:Google http://metadata.google.internal/computeMetadata/v1/instance/attributes/agent-worker-number)
/opt/raybootd/bin/raybootd install-service --dedicated-head --peers ray-head --nodes "$HOSTS" --rank $((worker + 1))
systemctl enable --now raybootd
