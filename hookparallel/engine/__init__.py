"""The life of one placed model: planning, applying a plan, correcting it, and undoing it."""
