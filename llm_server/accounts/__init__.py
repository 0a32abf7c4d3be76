"""Who the members are: users, keys, invites, identities and roles."""
