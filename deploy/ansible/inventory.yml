raybootd:
  # In rank order. The first three vote, so add new hosts at the end. Each must reach the others by these names.
  hosts:
    gpu[01:16]:
  vars:
    ansible_pipelining: true
    # The keys of /etc/raybootd/raybootd.toml. The role's defaults/main.yml has the other variables.
    raybootd_settings:
      head_store: /shared/raybootd/store
      log_dir: /shared/raybootd/logs
