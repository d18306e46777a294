"""Making several devices compute one call at once."""
