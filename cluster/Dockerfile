# From the repository's root:
#   docker build -f cluster/Dockerfile --target cpu -t masked-trading:cpu .
#   docker build -f cluster/Dockerfile --target gpu -t masked-trading:gpu .
# Every node of a cluster needs the same Python and Ray, so both images share one base.
FROM python:3.11-slim-bookworm AS base
# KubeRay's probes run wget; `ray up` needs rsync, and ssh from the head to the workers.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 ray
ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/opt/source/constraints.txt
# Each image is compiled for every family of CPUs that its builder can run: see docs/cluster.md.
ENV NUMBA_CACHE_DIR=/home/ray/.cache/numba
COPY constraints.txt /opt/source/

FROM base AS gpu
# PyTorch's default wheel brings the CUDA libraries; the node supplies only the driver, 580 or later.
RUN pip install torch boto3
COPY pyproject.toml README.md LICENSE /opt/source/
COPY rllib_masked_trading /opt/source/rllib_masked_trading
RUN pip install "/opt/source[gpu]"
# NVIDIA's runtime shows no GPU without the first of these. GKE mounts the driver in /usr/local/nvidia.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=/usr/local/nvidia/bin:$PATH
USER ray
WORKDIR /home/ray
RUN masked-trading compile --portable

FROM base AS cpu
# boto3 is for the autoscaler of `ray up` on AWS.
RUN pip install torch --extra-index-url https://download.pytorch.org/whl/cpu && pip install boto3
COPY pyproject.toml README.md LICENSE /opt/source/
COPY rllib_masked_trading /opt/source/rllib_masked_trading
RUN pip install /opt/source
USER ray
WORKDIR /home/ray
RUN masked-trading compile --portable
