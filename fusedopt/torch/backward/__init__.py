"""`in_backward=True`: stepping while `backward()` runs."""
