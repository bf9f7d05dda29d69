# From the repository's root: docker build -f docker/Dockerfile -t sqlgate .
FROM python:3.13-slim AS build
COPY pyproject.toml README.md /source/
COPY sqlgate /source/sqlgate
# sqlgate/demo links to it.
COPY fixtures/shop.sql /source/fixtures/
RUN python -m venv --without-pip /opt/sqlgate \
    && python -m pip --python /opt/sqlgate/bin/python install --no-cache-dir /source

FROM python:3.13-slim
COPY --from=build /opt/sqlgate /opt/sqlgate
RUN useradd --uid 10001 --no-create-home --shell /usr/sbin/nologin sqlgate \
    && install -d -o sqlgate -m 700 /var/lib/sqlgate
ENV PATH=/opt/sqlgate/bin:$PATH SQLGATE_LISTEN=0.0.0.0:6543 SQLGATE_STATE_DIR=/var/lib/sqlgate
USER 10001
# Mount the folder that holds sqlgate.toml here.
WORKDIR /etc/sqlgate
VOLUME /var/lib/sqlgate
EXPOSE 6543
HEALTHCHECK --interval=10s --timeout=3s --start-period=30s \
    CMD ["python", "-c", "import socket; socket.create_connection(('127.0.0.1', 6543), 2).close()"]
ENTRYPOINT ["sqlgate"]
CMD ["serve"]
