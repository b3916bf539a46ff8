"""How processes talk: credentials, channels, the element codec and its three carriers."""
