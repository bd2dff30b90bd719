"""Running a policy in an env, and logging its episodes.

From the top down:
    pairs       Runs several policies from the same seeds, to compare them
    rollout     `collect`: divides the episodes into blocks, runs the blocks and checks the result
    source      Turns whatever a user passes as an env into copies that can be stepped
    prober      Decides when an env must be probed for state that outlives a reset
    probing     Carries out that probe
    replays     Plays an env from one seed repeatedly, and compares the plays
    playing     The loop that steps the copies with a policy
    open_ended  Stops that loop if an env without a time limit never ends its episodes
    recording   Sorts the steps of that loop into episodes
    drivers     One stepping interface over plain envs, vector envs and SB3's VecEnv
"""
