"""The torch back end, which evaluates a rule with torch's own operations on any device."""
