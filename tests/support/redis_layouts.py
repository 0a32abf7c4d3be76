"""Redis with TLS and with Sentinel."""

import subprocess

import redis

from tests.support.processes import Process, free_port, redis_program, wait_for


def certificate(folder):
    """A self-signed certificate for 127.0.0.1, and its key."""
    paths = folder / "certificate.pem", folder / "key.pem"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-out", paths[0], "-keyout", paths[1]]
    subprocess.run(command, check=True, capture_output=True)
    return paths


def tls_arguments(folder, port):
    cert, key = certificate(folder)
    files = ["--tls-cert-file", cert, "--tls-key-file", key, "--tls-auth-clients", "no"]
    return ["--tls-port", port, *files], cert


class Sentinel(Process):
    def __init__(self, folder, master_port, password):
        self.port = free_port()
        path = folder / f"sentinel-{self.port}.conf"
        path.write_text(
            f"port {self.port}\nbind 127.0.0.1\ndir {folder}\nrequirepass watch\n"
            f"sentinel monitor llm 127.0.0.1 {master_port} 2\nsentinel auth-pass llm {password}\n"
            "sentinel down-after-milliseconds llm 1000\nsentinel failover-timeout llm 3000\n"
        )
        self.spawn([redis_program(), path, "--sentinel"])
        self.client = redis.Redis(port=self.port, password="watch", protocol=2, retry=None)
        wait_for(self.client.ping)

    @property
    def master(self):
        return self.client.sentinel_master("llm")


def replicated(stack):
    """A master, its replica, three sentinels, and the URL that names them."""
    login = ["--requirepass", "p@ss", "--masterauth", "p@ss", "--repl-diskless-sync-delay", 0]
    master = stack.own_redis(*login)
    replica = stack.own_redis(*login, "--replicaof", "127.0.0.1", master.port)
    client = redis.Redis(port=replica.port, password="p@ss", protocol=2)
    wait_for(lambda: client.info()["master_link_status"] == "up")
    sentinels = [stack.enter_context(Sentinel(stack.folder, master.port, "p@ss")) for _ in range(3)]
    for sentinel in sentinels:
        wait_for(lambda one=sentinel: one.master["num-other-sentinels"] == 2)
        wait_for(lambda one=sentinel: one.master["num-slaves"] == 1)
    hosts = ",".join(f"127.0.0.1:{sentinel.port}" for sentinel in sentinels)
    return master, sentinels, f"redis+sentinel://:p%40ss@{hosts}/llm?sentinel_password=watch"
