- name: Find out what the hosts have
  ansible.builtin.import_tasks: survey.yml

# Every host runs the new code before any is given new peers or a new secret.
- name: Install or upgrade
  ansible.builtin.import_tasks: package.yml

- name: Configure and start
  ansible.builtin.import_tasks: service.yml

- name: Wait until the cluster is ready
  ansible.builtin.command:
    argv: ["{{ raybootd_program }}", wait, --timeout, "{{ raybootd_timeout }}"]
  changed_when: false

- name: Read the settings in force
  ansible.builtin.command:
    argv: ["{{ raybootd_program }}", config, --json]
  register: raybootd_config
  changed_when: false

- name: Name the settings that a reload cannot apply
  ansible.builtin.debug:
    msg: "Not in force until the service is restarted, which ends this host's work: {{ pending | join(', ') }}"
  vars:
    pending: >-
      {{ (raybootd_config.stdout | from_json).settings | dict2items
         | selectattr('value.not_in_force', 'defined') | map(attribute='key') | list }}
  when: not ansible_check_mode and pending | length > 0
