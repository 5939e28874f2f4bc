"""The learner that meta-trains an optimizer network."""
