# For Ray's VM launcher, which makes a token and copies it to every node. The dashboard listens on
# the head's loopback alone, and is reached through SSH.
# Change the image to where you pushed cluster/Dockerfile's, and name an instance profile that may
# use your bucket.
#   ray up cluster/aws.yaml
#   ray dashboard cluster/aws.yaml
cluster_name: ctrdist
max_workers: 10
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-east-1
  availability_zone: us-east-1a  # one zone, for NCCL's sake
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: ctrdist:0.1.0
  container_name: ctrdist
  run_options: ["--ulimit nofile=65536:65536", "--ulimit memlock=-1"]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.2xlarge
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 256}}
  data:
    min_workers: 0
    max_workers: 8
    resources: {}
    node_config:
      InstanceType: c6i.8xlarge
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: &profile {Name: ctrdist-worker}
      BlockDeviceMappings: *disk
  trainers:
    min_workers: 0
    max_workers: 2
    resources: {}
    node_config:
      InstanceType: p5.48xlarge
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: *profile
      BlockDeviceMappings: *disk

setup_commands: []
head_setup_commands: []
head_start_ray_commands:
  - >-
    RAY_AUTH_MODE=token ray start --head --port=6379 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - RAY_AUTH_MODE=token ray start --address=$RAY_HEAD_IP:6379
