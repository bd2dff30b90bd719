algo: safeppo
clip: false
command: train
conf_file: null
constraint: null
delta: null
deterministic: false
device: auto
env: CartPole-v1
env_kwargs: null
epsilon: null
eval_episodes: 2
eval_freq: 500
gamma: null
gym_packages: []
horizon: null
hyperparams:
  n_steps: 64
  policy_kwargs:
    net_arch:
    - 4
log_folder: runs
log_interval: 1
margin: null
n_episodes: -1
n_jobs: null
n_timesteps: 1500.0
noise: null
num_threads: -1
progress: false
resume: null
return_range: null
reward_range: null
rho_minus: null
save_freq: -1
scheduler: null
seed: 0
spec: null
tensorboard_log: null
trained_agent: null
until:
  n_timesteps: 1500
uuid: false
vec_normalize: null
verbose: 1
