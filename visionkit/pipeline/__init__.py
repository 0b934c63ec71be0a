"""Fitting, cross-validation, calibration, scoring and result files. `execution` runs them in order."""
