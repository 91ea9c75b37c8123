# Launches a cluster on your own machines, on a private network. Replace the addresses below with theirs.
# Each machine needs SSH, rsync, Docker and NVIDIA's container toolkit.
# Set run.storage to an s3:// URI, or to a folder that every machine mounts. Add such a folder to run_options with --volume.
# This file passes Ray's validation, and has never been launched. docs/cluster.md has the commands.
cluster_name: raytrain
auth_mode: token

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]
auth:
  ssh_user: ubuntu

docker:
  container_name: raytrain
  head_image: rayproject/ray:2.61.0-py311-gpu
  worker_image: rayproject/ray:2.61.0-py311-gpu
  run_options: [--ulimit nofile=65536:65536]

# Run `ray up` from the repository's root. The repository is copied to every node and installed there.
file_mounts:
  ~/raytrain: .
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]
setup_commands:
  - pip install --constraint ~/raytrain/constraints.txt ~/raytrain[video,optuna]

# The dashboard listens on loopback only. `ray dashboard` reaches it through an SSH tunnel.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; RAY_JOB_STOP_WAIT_TIME_S=120 ray start --head --port=6379 --dashboard-host=127.0.0.1
    --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
