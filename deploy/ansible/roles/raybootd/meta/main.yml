galaxy_info:
  author: raybootd
  description: Installs, grows and upgrades a standing Ray cluster under systemd.
  license: Apache-2.0
  min_ansible_version: "2.15"
dependencies: []
