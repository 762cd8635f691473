"""The folders that pdecode itself writes, and the identity of the model that they belong to."""
