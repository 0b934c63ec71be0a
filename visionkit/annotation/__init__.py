"""The review application and active learning."""
