"""The parts of a decoder layer. Each owns its weights and its settings, and a mixer also its part of the cache."""

from pdecode.models.layers import attention, recurrent  # Importing a mixer registers it.
