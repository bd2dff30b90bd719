"""`SafeLearner`: an SB3 model that learns for as long as its losses are paid for in advance."""
