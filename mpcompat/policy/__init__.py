"""What may run in 16 bits: op classes as data, and what the device is good at."""
