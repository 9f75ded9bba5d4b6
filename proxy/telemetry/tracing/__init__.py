"""Makes OpenTelemetry spans, if the `OTEL_*` variables ask for them. Only then does it import the SDK."""
