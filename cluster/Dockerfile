# The image of every node, with or without GPUs. From the root of a checkout:
#   docker build -f cluster/Dockerfile -t ctrdist:0.1.0 .
FROM nvidia/cuda:13.0.1-base-ubuntu24.04

# g++ and Python's headers are for torch.compile, wget for KubeRay's probes, and ssh and rsync for
# the autoscaler of Ray's VM launcher.
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        g++ libibverbs1 ibverbs-providers openssh-client python3-dev python3-venv rsync wget \
    && rm -rf /var/lib/apt/lists/*

RUN python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0

COPY pyproject.toml README.md /src/
COPY ctrdist /src/ctrdist
COPY jobs /src/jobs
RUN pip install --no-cache-dir "/src[cuda]" boto3

USER ubuntu
WORKDIR /home/ubuntu
