"""`trade`: from a policy to orders at a broker, one closed bar at a time."""
