"""Each built-in method's manifest, template and tuning notes, and the configs that a new lab starts with."""
