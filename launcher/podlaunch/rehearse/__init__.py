"""A job in miniature: trained, saved, killed, resumed, compared, exported and loaded again."""
