"""Drills that put the launchers through the real SLURM and the real gcloud, on loopback."""
