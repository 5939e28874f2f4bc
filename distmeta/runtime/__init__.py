"""Devices, hosts and the compiled step. It knows the learner protocol, and no learner."""
