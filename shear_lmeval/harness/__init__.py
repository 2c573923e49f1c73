"""The only code that imports lm-eval: registration, the model class and the tasks."""
