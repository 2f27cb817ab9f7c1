"""podlaunch beside its peers, on OpenSSH hosts on loopback. See docs/measurements.md."""
