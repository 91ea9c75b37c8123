# Use this file on a cluster that has Ray 2.61.0 on Python 3.11 or newer, but does not have this package:
#   ray job submit --working-dir . --runtime-env cluster/runtime-env.yaml -- python -m raytrain_app train ...
# Put no API key here. Ray shows a job's environment to everyone who can reach the cluster.

# If you submit from another project's folder, change this to the path of raytrain_app in your clone.
py_modules: [raytrain_app]
pip:
  - av==18.1.1
  - click==8.5.1
  - Jinja2==3.1.6
  - matplotlib==3.11.2
  - numpy==2.4.6
  - nvidia-ml-py==13.620.70
  - optuna==5.1.0
  - pandas==3.1.2
  - pillow==13.0.0
  - psutil==7.2.2
  - pyarrow==27.0.0
  - pydantic==2.14.4
  - PyYAML==6.0.5
  - ray[train,default]==2.61.0
  - rich==15.0.0
  - safetensors==0.8.0
  - torch==2.13.0
  - wandb==0.32.0
env_vars:
  RAY_JOB_STOP_WAIT_TIME_S: "120"   # `ray job stop` waits this many seconds for the run to save a checkpoint.
config:
  setup_timeout_seconds: 1800       # Installing is slow, because torch with CUDA is several gigabytes.
