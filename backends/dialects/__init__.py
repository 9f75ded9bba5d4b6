"""Holds what differs between vLLM and SGLang: their fields, their routes and their faults."""
