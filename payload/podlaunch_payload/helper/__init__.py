"""The helper: a program that is sent to a host with each connection, and runs the launcher's calls there.

It runs on whatever Python the host has, so this package uses only the standard library of Python 3.8 and imports
nothing from outside itself. The launcher and the agent share its frames, files and locks.

An operation is a function that takes the call's `Stream` first, and whose other arguments and result are JSON. The
launcher passes the function itself to `Remote.call`.
"""
