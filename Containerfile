# `make image` builds the wheel into dist/, and then this. BASE needs Python 3.11 or later with venv.
ARG BASE=python:3.12-slim
FROM ${BASE}

# Wheels of the dependencies may lie beside raybootd's, for a build without a network.
ARG PIP_NO_INDEX=0
RUN --mount=type=bind,source=dist,target=/wheels \
    python3 -m venv --system-site-packages /opt/raybootd && \
    /opt/raybootd/bin/pip install --no-cache-dir --find-links /wheels /wheels/raybootd-*.whl
ENV PATH=/opt/raybootd/bin:$PATH

# Any uid will do: raybootd needs no home and no passwd entry, and writes to /tmp alone.
USER 10001:10001
WORKDIR /tmp
EXPOSE 1280

HEALTHCHECK --interval=15s --timeout=5s --start-period=15s CMD ["python", "-ISc", \
    "import os, socket; p = os.environ.get('RAYBOOTD_PORT', ''); s = socket.create_connection(('127.0.0.1', int(p) if p.isdigit() else 1280), 4); s.send(b'GET /healthz HTTP/1.0\\r\\n\\r\\n'); assert b' 200 ' in s.recv(99)"]

# The keeper is a complete init: it reaps orphans and passes signals on.
ENTRYPOINT ["raybootd"]
CMD ["serve"]
