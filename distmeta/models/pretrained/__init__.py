"""Image backbones with published weights."""
