"""Devices, checkpoints and logs. Knows the learner protocol and no learner."""
