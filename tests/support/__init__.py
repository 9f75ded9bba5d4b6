"""What the tests share: the harness, the scripted engine, recordings and stored records."""
