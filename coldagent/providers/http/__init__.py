"""The HTTP connections of providers' clients."""
