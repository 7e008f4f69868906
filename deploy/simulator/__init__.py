"""A whole cluster on virtual time: the production policies, driven by models of the servers."""
