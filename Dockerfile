# The full image has the C compiler that mypyc needs. Compiling takes a few minutes; COMPILED=false skips it.
FROM python:3.12 AS build
ARG COMPILED=true
WORKDIR /src
COPY . .
RUN python -m venv /opt/thinkproxy \
    && HATCH_BUILD_HOOK_ENABLE_MYPYC=$COMPILED /opt/thinkproxy/bin/pip install --no-cache-dir -c constraints.txt '.[otel]'

FROM python:3.12-slim
RUN useradd --uid 10001 --no-create-home --shell /usr/sbin/nologin thinkproxy
COPY --from=build /opt/thinkproxy /opt/thinkproxy
ENV PATH=/opt/thinkproxy/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    THINKPROXY_HOST=0.0.0.0
# A number, so that an orchestrator can tell that it is not root.
USER 10001
EXPOSE 8080
# http.client, because the image has no curl and urllib would follow an HTTP_PROXY variable.
HEALTHCHECK --interval=15s --timeout=5s --start-period=15s \
    CMD ["python", "-c", "import http.client, os, sys; c = http.client.HTTPConnection('127.0.0.1', int(os.environ.get('THINKPROXY_PORT') or 8080)); c.request('GET', '/health'); sys.exit(c.getresponse().status != 200)"]
ENTRYPOINT ["thinkproxy"]
CMD ["serve"]
