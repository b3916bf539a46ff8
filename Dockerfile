# Workers and trainers need the same Python minor version, and the pipeline's packages.
ARG PYTHON=3.11

FROM python:${PYTHON}-slim AS build
ARG EXTRAS=all
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY client client
COPY dispatcher dispatcher
COPY feedline feedline
COPY pipeline pipeline
COPY protos protos
COPY transport transport
COPY worker worker
RUN python -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir ".[${EXTRAS}]"

FROM python:${PYTHON}-slim
# A new volume takes the owner and mode of the folder that it covers.
RUN groupadd --gid 10001 feedline \
    && useradd --uid 10001 --gid 10001 --create-home feedline \
    && install -d -o feedline -g feedline -m 700 /var/lib/feedline/key /var/lib/feedline/journal
COPY --from=build /opt/venv /opt/venv
WORKDIR /home/feedline
COPY examples/shared_job.py examples/
ENV PATH=/opt/venv/bin:$PATH
# By number, so that Kubernetes can tell that it is not root.
USER 10001:10001
CMD ["feedline", "--help"]
