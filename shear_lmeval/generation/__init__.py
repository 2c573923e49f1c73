"""Text on top of the engine: prompts, stop strings, and procedures that turn jobs into a response."""
