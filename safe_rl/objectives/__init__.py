"""What a policy is judged on: outcomes of an episode, and constraints on their statistics."""
