"""Puts environments, code and inputs on the hosts. Each is named by its hash, so it is sent or built only once."""
