"""One module for each provider, behind the narrow contracts in `base`."""
