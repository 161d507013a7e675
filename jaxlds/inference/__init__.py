"""Inference methods, which compute posteriors for the API and statistics for the learners."""
