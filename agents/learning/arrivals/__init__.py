"""Episodes that reach an agent from outside, and not from an env that it steps itself.

`admission.admit` is the way in. It asks the other modules three questions:

    repeats      Has the agent seen these episodes before?
    authorship   Which of the agent's policies played them, if any?
    forms        How do they look as the agent's own episodes?
"""
