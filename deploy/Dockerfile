FROM python:3.11-slim

ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
WORKDIR /src

# Install dependencies first, so that a source change reuses their cached layers. Both images share this layer.
COPY pyproject.toml constraints.txt deploy/requirements.py ./
RUN python requirements.py > requirements.txt \
    && grep -v '^torch\b' requirements.txt > without-torch.txt \
    && pip install -c constraints.txt -r without-torch.txt

# A new volume inherits the owner of the directory that it is mounted on.
RUN useradd --uid 10001 --user-group --home-dir /state --no-create-home cellfed \
    && install -d -o cellfed -g cellfed /runs /state /keys/central /keys/manager /keys/subnode /keys/redis

# TORCH=no builds the server image, for nodes that do not train.
ARG TORCH=yes
# Nodes train on the CPU: the package index of PyTorch's CPU builds omits several GB of CUDA libraries.
ARG TORCH_INDEX_URL=
RUN if [ "$TORCH" = no ]; then exit 0; fi \
    && if [ -n "$TORCH_INDEX_URL" ]; then \
        PIP_NO_INDEX=0 pip install --no-deps --index-url "$TORCH_INDEX_URL" -c constraints.txt torch; \
    fi \
    && pip install -c constraints.txt -r requirements.txt

COPY . .
RUN pip install --no-deps .

ENV CELLFED_RUNS=/runs CELLFED_KEYS=/keys CELLFED_STATE=/state PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /
CMD ["cellfed", "--help"]
