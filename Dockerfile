# Two images: `light` for the gateway, tokenizer, scheduler and detokenizer, and `worker`, which adds torch.
ARG BASE_IMAGE=docker.io/library/python:3.12-slim

FROM ${BASE_IMAGE} AS base
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1 HF_HOME=/models
# Volumes take their owner and mode from these folders. They are open to all, since `user:` may name anyone.
RUN useradd --uid 1000 --create-home tokenbus && install -d -m 1777 /models /keys /gpus /cache
WORKDIR /home/tokenbus

FROM base AS compiler
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists

FROM compiler AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source && python -m zipfile --list /wheel/*.whl | grep -q _portable

FROM base AS light-dependencies
COPY pyproject.toml constraints.txt deploy/dependencies.py ./
RUN python dependencies.py --without torch > requirements.txt \
    && pip install --constraint constraints.txt --requirement requirements.txt && rm ./*.*

# Triton needs a C compiler at run time, for its launchers.
FROM compiler AS worker-dependencies
COPY pyproject.toml constraints.txt deploy/dependencies.py ./
# Such as https://download.pytorch.org/whl/cpu, whose torch is gigabytes smaller. Default: PyPI's, which suits GPUs too.
ARG TORCH_INDEX_URL
RUN python dependencies.py > requirements.txt \
    && pip install ${TORCH_INDEX_URL:+--extra-index-url $TORCH_INDEX_URL} \
        --constraint constraints.txt --requirement requirements.txt && rm ./*.*

FROM worker-dependencies AS worker
ENV TRITON_CACHE_DIR=/tmp/triton TOKENBUS_WEIGHT_CACHE_DIR=/cache
COPY --from=wheel /wheel /wheel
RUN pip install --no-deps /wheel/*.whl
USER 1000
ENTRYPOINT ["tokenbus"]

FROM light-dependencies AS light
COPY --from=wheel /wheel /wheel
RUN pip install --no-deps /wheel/*.whl
USER 1000
ENTRYPOINT ["tokenbus"]
