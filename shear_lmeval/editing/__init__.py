"""SHEAR: where steps start, the probe, the control law, and the artifact that holds them."""
