"""SSH access to hosts.

A call goes from a command (`remote`) over its `session` to the `pool` process, and from there over a
`helper_connection` to the helper on the host. Only the pool imports Fabric and paramiko, so a command that finds its
hosts connected does not wait for those imports.
"""
