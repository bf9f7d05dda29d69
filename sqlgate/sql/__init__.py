"""From SQL text to facts about a statement."""
