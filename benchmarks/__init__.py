"""Compares podlaunch's speed with other tools', on OpenSSH hosts on loopback. See docs/measurements.md."""
