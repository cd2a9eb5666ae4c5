- name: Write the settings, if raybootd accepts them
  ansible.builtin.template:
    src: raybootd.toml.j2
    dest: "{{ raybootd_folder }}/raybootd.toml"
    mode: "0644"
    validate: "{{ raybootd_program | quote }} install-service --dry-run --config %s"

- name: Give every host the one secret
  when: raybootd_secret | length > 0 or raybootd_holders | length < ansible_play_hosts | length
  block:
    - name: Make its folder
      ansible.builtin.file:
        path: "{{ raybootd_secret_file | dirname }}"
        state: directory
        mode: "0755"

    - name: Make a secret
      ansible.builtin.command:
        argv: ["{{ raybootd_program }}", secret, "{{ raybootd_secret_file }}"]
      when: raybootd_secret | length == 0 and raybootd_holders | length == 0
      delegate_to: "{{ ansible_play_hosts | first }}"
      run_once: true
      changed_when: true

    - name: Read the secret
      ansible.builtin.slurp:
        src: "{{ raybootd_secret_file }}"
      register: raybootd_secret_read
      when: raybootd_secret | length == 0 and not ansible_check_mode
      delegate_to: "{{ (raybootd_holders + ansible_play_hosts) | first }}"
      run_once: true
      no_log: true

    - name: Write the secret
      ansible.builtin.copy:
        content: "{{ (raybootd_secret or raybootd_secret_read.content | b64decode) | trim }}\n"
        dest: "{{ raybootd_secret_file }}"
        owner: root
        mode: "0600"
      when: raybootd_secret | length > 0 or (inventory_hostname not in raybootd_holders and not ansible_check_mode)
      no_log: true
      diff: false

- name: Install the unit, the config file and the user
  ansible.builtin.command:
    argv: ["{{ raybootd_program }}", install-service, --config, "{{ raybootd_folder }}/raybootd.toml"]
  register: raybootd_install
  changed_when: "'wrote ' in raybootd_install.stdout"

- name: Reload, if the running agent has not read these files
  ansible.builtin.shell: |
    set -e
    files=$(stat --dereference --format '%n %i %y' /etc/raybootd/raybootd.toml {{ raybootd_secret_file }} | cksum)
    test "$files" != {{ raybootd_has.applied | quote }} || exit 0
    if systemctl is-active --quiet raybootd; then systemctl reload raybootd; fi
    echo "$files" | tee {{ raybootd_folder | quote }}/applied
  register: raybootd_reload
  changed_when: raybootd_reload.stdout | length > 0

- name: Start the service, now and at each boot
  ansible.builtin.systemd_service:
    name: raybootd
    enabled: true
    state: started
  when: not ansible_check_mode or raybootd_has.installed | length > 0
