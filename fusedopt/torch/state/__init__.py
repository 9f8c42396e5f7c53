"""`optimizer.state`: how a step finds it, and how it is saved and loaded."""
