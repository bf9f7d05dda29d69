"""What an agent may see: masks, row filters and hidden tables, applied at the source."""
