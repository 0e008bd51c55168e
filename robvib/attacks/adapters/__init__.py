"""Adapters that run third-party toolkits' attacks, and work around their failure modes."""
