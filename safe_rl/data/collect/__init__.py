"""Running a policy in an env, and logging its episodes."""
