env_kwargs: {}
learner_kwargs:
  n_steps: 64
n_timesteps: 1500.0
policy: MlpPolicy
policy_kwargs:
  net_arch:
  - 4
