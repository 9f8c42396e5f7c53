"""The parts of tools/test-gpu.sh. `report` runs each of the others in a process of its own."""
