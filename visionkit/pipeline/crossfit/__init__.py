"""Cross-fitting: frozen features are extracted once, and the heads of five folds are fitted together.

Every image outside the test split trains four of the five heads and is predicted by the fifth. These
out-of-fold predictions replace a validation split. The final head is fitted on all of these images.
"""
