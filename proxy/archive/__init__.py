"""Stores the Responses API's responses, and finds them again for the requests that name them."""
