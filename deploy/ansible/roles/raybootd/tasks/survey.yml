- name: Read what is installed
  ansible.builtin.shell: |
    python={{ (raybootd_venv ~ '/bin/python') | quote }} folder={{ raybootd_folder | quote }}
    exec 2>/dev/null
    cat <<END
    {"ray": "$("$python" -I -c 'from importlib.metadata import version; print(version("ray"))')",
     "service": "$(systemctl is-active raybootd)",
     "installed": "$(cat "$folder/installed")",
     "applied": "$(cat "$folder/applied")"}
    END
  register: raybootd_survey
  changed_when: false
  check_mode: false

- name: Look for the secret
  ansible.builtin.stat:
    path: "{{ raybootd_secret_file }}"
    checksum_algorithm: sha256
    get_mime: false
    get_attributes: false
  register: raybootd_secret_stat
  no_log: true

- name: Note what this host has
  ansible.builtin.set_fact:
    raybootd_has: "{{ raybootd_survey.stdout | from_json }}"

- name: Note what the cluster has
  ansible.builtin.set_fact:
    raybootd_holders: "{{ holders | map(attribute='inventory_hostname') | list }}"
    raybootd_secret_count: "{{ holders | map(attribute='raybootd_secret_stat.stat.checksum') | unique | length }}"
    # Only a host that has been in the cluster counts: a new one may come with another Ray.
    raybootd_rays: "{{ holders | map(attribute='raybootd_has.ray') | select | unique | list }}"
  vars:
    holders: "{{ raybootd_hosts | selectattr('raybootd_secret_stat.stat.exists') | list }}"
  run_once: true

- name: Refuse what would split the cluster or end its work
  ansible.builtin.fail:
    msg: "{{ item.text }}"
  loop:
    - refused: "{{ raybootd_holders | length == 0 and absent | length > 0 }}"
      text: >-
        None of these hosts is in a cluster yet, and {{ absent | join(', ') }} may be.
        Run this on the whole group, with no --limit.
    - refused: "{{ raybootd_secret_count | int > 1 and raybootd_secret | length == 0 }}"
      text: The hosts have different secrets. Give the right one as raybootd_secret.
    - refused: "{{ rays | length > 1 }}"
      text: >-
        A cluster has one version of Ray, and this would make it {{ rays | join(' and ') }}.
        A change of Ray ends running work, so the role leaves it to you; see the runbook.
  loop_control:
    label: ""
  vars:
    absent: "{{ groups[raybootd_group] | difference(ansible_play_hosts) | sort }}"
    rays: "{{ (raybootd_rays + [raybootd_ray_version | string]) | select | unique | list }}"
  when: item.refused | bool
  run_once: true
  any_errors_fatal: true
