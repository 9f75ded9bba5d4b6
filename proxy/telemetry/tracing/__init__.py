"""Makes OpenTelemetry spans, if the `OTEL_*` variables ask for them. Only then is the SDK imported."""
