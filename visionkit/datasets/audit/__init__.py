"""The dataset audit: its summary, its console warnings and the cleaned manifest."""
