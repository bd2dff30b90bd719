# Arguments of SafePPO by env id, with the length of the run. PPO's own may stand among them.

default:
  policy: MlpPolicy
  n_timesteps: 300000

CartPole-v1:
  policy: MlpPolicy
  n_timesteps: 150000
