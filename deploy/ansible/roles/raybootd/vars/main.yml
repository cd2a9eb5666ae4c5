raybootd_program: "{{ raybootd_venv }}/bin/raybootd"
raybootd_secret_file: /etc/raybootd/secret
# The role's own files on a host. `installed` and `applied` are written after the reload that puts a change in
# force, so a run that was cut short is finished by the next.
raybootd_folder: "{{ raybootd_venv }}/ansible"
raybootd_hosts: "{{ ansible_play_hosts | map('extract', hostvars) }}"
raybootd_pip: "{{ [raybootd_venv ~ '/bin/python', '-m', 'pip', 'install', '--quiet'] + raybootd_pip_args }}"
