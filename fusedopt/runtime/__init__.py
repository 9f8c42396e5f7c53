"""Turns a step into launches: checks the arrays, traces and plans the rule, and keeps the state."""
