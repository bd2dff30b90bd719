# Arguments of SafePPO by env id, with the length of the run. PPO's own may stand among them.
# Each length is past the slowest seed of docs/benchmarks.md, or on LunarLander the median one.
# On CartPole and Pendulum, no setting that was tried beats the defaults.

default:
  policy: MlpPolicy
  n_timesteps: 300000

CartPole-v1:
  policy: MlpPolicy
  n_timesteps: 100000

InvertedPendulum-v5:
  policy: MlpPolicy
  n_timesteps: 120000
  gamma: 0.97

Acrobot-v1:
  policy: MlpPolicy
  n_timesteps: 250000
  clip_range: 0.2
  n_epochs: 8

Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: 400000

# With --rho-minus initial --margin 5%, 500,000 steps are enough.
LunarLander-v3:
  policy: MlpPolicy
  n_timesteps: 3500000

# Long episodes and three joints leave little room for a step, so this floor stays at the start.
Hopper-v5:
  policy: MlpPolicy
  rho_minus: initial
  margin: 5%
  n_timesteps: 1000000
