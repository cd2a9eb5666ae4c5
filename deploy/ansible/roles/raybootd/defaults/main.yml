# The inventory group whose hosts are the peers, in its order.
raybootd_group: raybootd
# The keys of /etc/raybootd/raybootd.toml, which the role writes whole.
raybootd_settings: {}
# The secret, from Ansible Vault for example. Empty: the one that the hosts have, or else a new one.
raybootd_secret: ""

# A checkout, a wheel or a git URL, as pip takes it on the machine that runs Ansible. Default: this checkout.
raybootd_source: "{{ (role_path ~ '/../../../..') | realpath }}"
# For the first installation. Empty: the newest. Later every host gets the version that the cluster has.
raybootd_ray_version: ""
# More requirements for the same environment, such as torch==2.13.0.
raybootd_packages: []
# More arguments for pip on the hosts, such as [--index-url, URL].
raybootd_pip_args: []
# Python 3.11 or later with its venv module, the very same version on every host.
raybootd_python: python3
raybootd_venv: /opt/raybootd

# How long to wait for the cluster to be ready.
raybootd_timeout: 10m
