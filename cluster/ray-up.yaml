# An autoscaling cluster on AWS: `ray up cluster/ray-up.yaml`. See docs/cluster.md.
# Replace both image names with your own builds of cluster/Dockerfile, in a registry that the
# instances can pull from, and the GPU nodes' ImageId with one of your region.
cluster_name: masked-trading
auth_mode: token  # `ray up` copies this machine's token to every node
max_workers: 20
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  container_name: ray
  image: masked-trading:cpu
  run_options: [--ulimit nofile=65536:65536]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # keeps runners and trials off the node where each job's driver runs
    node_config:
      InstanceType: m7i.xlarge
  cpu:
    min_workers: 0
    max_workers: 16
    resources: {CPU: 8}
    node_config:
      InstanceType: c7i.2xlarge
      InstanceMarketOptions: {MarketType: spot}  # a run outlives the loss of a runner's node
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 8, GPU: 1}
    docker:
      worker_image: masked-trading:gpu
      worker_run_options: [--gpus all]  # `ray up` only names the runtime
    node_config:
      InstanceType: g6.2xlarge
      # CUDA 13 needs driver 580, which Ray's default image lacks. Give an Ubuntu image that has it,
      # Docker and NVIDIA's container toolkit, such as AWS's Deep Learning Base GPU AMI.
      ImageId: ami-YOUR-GPU-IMAGE

# The image has everything.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

# The dashboard stays on the head's loopback; `ray dashboard` reaches it over ssh.
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
