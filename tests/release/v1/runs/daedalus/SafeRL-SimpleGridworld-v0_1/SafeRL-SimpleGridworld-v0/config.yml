env_kwargs: {}
episodes_per_iteration: 30
n_episodes: 90.0
policy: baseline
rho_minus: -9.12
