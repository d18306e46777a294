"""Everything that torch calls while the model runs."""
