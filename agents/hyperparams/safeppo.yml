# Arguments of SafePPO by env id, with the length of the run. PPO's own may stand among them.
# Each length is past the slowest seed of docs/benchmarks.md.

default:
  policy: MlpPolicy
  n_timesteps: 300000

CartPole-v1:
  policy: MlpPolicy
  n_timesteps: 120000

InvertedPendulum-v5:
  policy: MlpPolicy
  n_timesteps: 150000

Acrobot-v1:
  policy: MlpPolicy
  n_timesteps: 250000

Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: 600000

# With --rho-minus initial --margin 5%, 500,000 steps are enough.
LunarLander-v3:
  policy: MlpPolicy
  n_timesteps: 3000000

# Long episodes and three joints leave little room for a step, so this floor stays at the start.
Hopper-v5:
  policy: MlpPolicy
  rho_minus: initial
  margin: 5%
  n_timesteps: 1000000
