"""Ray Serve, with a replica on each of three nodes: `raybootd exec -- serve run --non-blocking serve_app:app`."""

import socket

from ray import serve


@serve.deployment(num_replicas=3, max_replicas_per_node=1, ray_actor_options={"num_cpus": 0})
class Hello:
    def __call__(self, request):
        return f"hello from {socket.gethostname()}"


app = Hello.bind()
