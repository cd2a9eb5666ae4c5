# ansible-playbook -i inventory.yml raybootd.yml
- name: Make these hosts a standing Ray cluster
  hosts: raybootd
  become: true
  gather_facts: false
  roles:
    - raybootd
