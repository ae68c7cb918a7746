"""These modules draw the values of a batch's conditions, and apply the built-in ones."""
