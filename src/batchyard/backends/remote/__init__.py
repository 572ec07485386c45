"""What all back ends share whose attempts are run by a provider: a scheduler or a cloud service."""
