# One image holds both commands: `corral` (the default) and `corral-operator`.
ARG BASE=python:3.11-slim

# Only the list leaves this stage, so other edits to pyproject.toml keep the dependency layer cached.
FROM ${BASE} AS requirements
COPY pyproject.toml /
RUN python -c "import tomllib; print(*tomllib.load(open('/pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
    > /requirements.txt

FROM ${BASE} AS dependencies
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
COPY constraints.txt /
COPY --from=requirements /requirements.txt /
# The root filesystem is read-only at run time, so Python could not keep bytecode that it compiled then.
RUN python -m venv --without-pip /opt/corral \
    && pip --python /opt/corral/bin/python install --quiet --no-compile -c /constraints.txt -r /requirements.txt \
    && python -m compileall -q -j 0 --invalidation-mode unchecked-hash /opt/corral/lib \
    && pip install --quiet -c /constraints.txt hatchling

FROM dependencies AS application
WORKDIR /source
COPY . .
RUN pip wheel --quiet --no-deps --no-build-isolation --wheel-dir /wheels . \
    && pip --python /opt/corral/bin/python install --quiet --no-compile --no-deps --no-warn-script-location \
        --root /staged /wheels/*.whl \
    && python -m compileall -q -s /staged -p / --invalidation-mode unchecked-hash /staged/opt/corral/lib

FROM ${BASE}
# The official image ships its standard library without bytecode.
RUN useradd --uid 10001 --user-group --no-create-home --shell /usr/sbin/nologin corral \
    && install -d -o corral -g root -m 770 /data \
    && python -m compileall -q -x '/(tests?|site-packages)/' \
        "$(python -c "import sysconfig; print(sysconfig.get_path('stdlib'))")"
COPY --from=dependencies /opt/corral /opt/corral
COPY --from=application /staged/opt/corral /opt/corral
ENV PATH=/opt/corral/bin:$PATH PYTHONUNBUFFERED=1 CORRAL_HOST=0.0.0.0
# Chats go to /data/corral. SQLite's temporary files go to the volume too, as nothing else may be writable.
ENV XDG_DATA_HOME=/data SQLITE_TMPDIR=/data
VOLUME /data
USER 10001:10001
EXPOSE 2330 2331
ENTRYPOINT ["corral"]
CMD ["serve"]
