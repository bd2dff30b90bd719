# Arguments of Daedalus2 by env id. An id that is not listed here takes its entry in daedalus.yml.
# The thesis's exact configuration is: -params search:cma-kfold estimator:npdis bound:cut

SafeRL/MountainCarRepeat-v0:
  policy: baseline
  rho_minus: -28.5
  n_episodes: 1500
