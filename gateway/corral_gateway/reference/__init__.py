"""The API reference: an OpenAPI document of the client port, and a page made from it."""
