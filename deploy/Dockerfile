# One image for every role, since Ray needs the same Python and Ray on all of its nodes.
#   docker build -f deploy/Dockerfile -t relight .
# Build on top of it to add your own code and libraries.
FROM python:3.11-slim

# KubeRay's health probes call wget, and the agent that they ask is part of ray[default].
# torch.compile needs a C and a C++ compiler. Debian keeps only the newest version of each.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ wget \
    && rm -rf /var/lib/apt/lists/*

ARG EXTRAS=demo,data,sweep
RUN --mount=type=bind,target=/source,rw \
    pip install --no-cache-dir --constraint /source/constraints.txt \
    "/source[${EXTRAS}]" "ray[default]"

COPY deploy/prefect.yaml deploy/automations.yaml deploy/*.sh /deploy/

RUN useradd --create-home --uid 1000 relight && install -d -o relight /jobs
USER 1000
WORKDIR /jobs

# Without this file, Ray's head asks every cloud's metadata address where it is running.
RUN echo "provider: {type: local}" > /home/relight/ray_bootstrap_config.yaml

ENV RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_worker_niceness=0 \
    PREFECT_SERVER_ANALYTICS_ENABLED=false \
    PREFECT_SERVER_UI_STATIC_DIRECTORY=/home/relight/.prefect/ui \
    PYTHONUNBUFFERED=1

CMD ["relight", "--help"]
