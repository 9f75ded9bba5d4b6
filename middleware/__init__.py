"""The pure core: formats, the splitter, policies and the writer. No I/O and no engine quirks."""
