"""The classes behind the YAML files in `tasks/`."""
