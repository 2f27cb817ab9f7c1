"""Cloud hosts in namespaces of their own, which look like real ones to the libraries that inspect them."""
