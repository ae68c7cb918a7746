"""Finding and hashing everything that a batch's results depend on."""
