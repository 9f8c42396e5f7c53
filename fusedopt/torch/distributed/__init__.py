"""Parameters that are spread over devices and processes."""
