"""Problems and their answers, from benchmarks or a user's file. Imports neither lm-eval nor torch."""
