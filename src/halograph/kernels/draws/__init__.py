"""The random draws that every device must make alike, as a CPU makes them."""
