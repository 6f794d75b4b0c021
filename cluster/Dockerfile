# The image of every node, with or without GPUs. From the root of a checkout:
#   docker build -f cluster/Dockerfile -t ctrdist:0.1.0 .                           # InfiniBand, RoCE
#   docker build -f cluster/Dockerfile -t ctrdist:0.1.0 --build-arg NETWORK=efa .   # AWS
ARG NETWORK=verbs

FROM nvidia/cuda:13.0.1-base-ubuntu24.04 AS system
ARG DEBIAN_FRONTEND=noninteractive
# g++ and Python's headers are for torch.compile, wget for KubeRay's probes, and ssh and rsync for
# the autoscaler of Ray's VM launcher.
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        ca-certificates g++ openssh-client python3-dev python3-venv rsync wget \
    && rm -rf /var/lib/apt/lists/*

FROM system AS verbs
RUN apt-get update \
    && apt-get install -y --no-install-recommends libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*

# NCCL reaches EFA only through libfabric and the aws-ofi-nccl plugin, which AWS's installer brings.
# Without --disable-ngc, the installer may take an NVIDIA image for NGC's and change what it installs.
FROM system AS efa
ARG DEBIAN_FRONTEND=noninteractive
ARG EFA_VERSION=1.50.0
WORKDIR /tmp/efa
RUN wget -q https://efa-installer.amazonaws.com/aws-efa-installer-$EFA_VERSION.tar.gz \
    && tar -xf aws-efa-installer-$EFA_VERSION.tar.gz --strip-components=1 \
    && apt-get update \
    && ./efa_installer.sh -y --skip-kmod --skip-limit-conf --skip-mpi --no-verify --disable-ngc \
    && rm -rf /tmp/efa/* /var/lib/apt/lists/*
# The plugin opens libcudart.so, a name that only CUDA's devel images have. If the plugin can't
# load, NCCL falls back to TCP without an error, so the build fails here instead.
RUN ln -s /usr/local/cuda/lib64/libcudart.so.13 /opt/amazon/ofi-nccl/lib/libcudart.so \
    && test -e /opt/amazon/ofi-nccl/lib/libcudart.so \
    && test -e /opt/amazon/ofi-nccl/lib/libnccl-net-ofi.so
ENV LD_LIBRARY_PATH=/opt/amazon/efa/lib:/opt/amazon/ofi-nccl/lib:$LD_LIBRARY_PATH \
    NCCL_NET_PLUGIN=ofi

FROM $NETWORK
RUN python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0

COPY pyproject.toml README.md /src/
COPY ctrdist /src/ctrdist
COPY jobs /src/jobs
ARG RAY_VERSION=2.61.0
RUN pip install --no-cache-dir "/src[cuda,faiss,serve]" boto3 "ray==$RAY_VERSION"

# Ray 2.61's VM launcher mounts the token under the image's HOME variable, or else under /root.
USER ubuntu
ENV HOME=/home/ubuntu
WORKDIR /home/ubuntu
# Docker would make the mount's folder root's.
RUN mkdir .ray
