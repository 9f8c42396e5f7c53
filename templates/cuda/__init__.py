"""Templates of the cuda back end."""
