# Arguments of Daedalus by env id, with the length of the run as n_episodes or n_timesteps.

default:
  policy: baseline
  rho_minus: incumbent
  n_episodes: 2000

CartPole-v1:
  policy: LinearPolicy
  rho_minus: incumbent
  n_episodes: 4000

SafeRL/SimpleGridworld-v0:
  policy: baseline
  rho_minus: -9.12
  n_episodes: 700

SafeRL/Gridworld-v0:
  policy: baseline
  rho_minus: -72.42
  n_episodes: 10000
  episodes_per_iteration: 500

SafeRL/MountainCarRepeat-v0:
  policy: baseline
  rho_minus: -28.5
  n_episodes: 1000

SafeRL/DigitalMarketing-v0:
  policy: baseline
  rho_minus: 0.0432
  n_episodes: 500000
  episodes_per_iteration: 25000
