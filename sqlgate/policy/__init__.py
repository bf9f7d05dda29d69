"""The policy file: its model, editing and reloading."""
