"""The path of a request, from its body to its last byte."""
