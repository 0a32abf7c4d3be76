# The front end and workers, without vLLM. Build from the checkout's root:
#   docker build -f deploy/docker/Dockerfile -t llm-server .
FROM python:3.11-slim

# For the private Redis, where the config names no other.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends redis-server \
    && rm -rf /var/lib/apt/lists/*

COPY requirements.txt /source/
RUN pip install --no-cache-dir -r /source/requirements.txt
COPY . /source/
RUN pip install --no-cache-dir --no-deps /source \
    && useradd --system --create-home --home-dir /var/lib/llm-server llm-server

USER llm-server
WORKDIR /var/lib/llm-server
VOLUME /var/lib/llm-server
EXPOSE 5000
HEALTHCHECK CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:5000/healthz')"]
ENTRYPOINT ["llm-server"]
CMD ["serve", "--listen", "0.0.0.0:5000"]
