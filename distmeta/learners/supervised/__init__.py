"""How any model is run on labelled examples, and scored on them."""
