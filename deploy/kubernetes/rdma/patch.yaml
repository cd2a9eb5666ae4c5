# Lets NCCL lock memory for RDMA.
# Kubernetes gives a capability to root alone. So the container starts as root, and setpriv hands IPC_LOCK on to uid
# 10001 before anything of raybootd's runs. The namespace must allow that: IPC_LOCK is beyond the baseline level.
kind: any
metadata: { name: any }
spec:
  template:
    spec:
      containers:
        - name: node
          command:
            - setpriv
            - --reuid=10001
            - --regid=10001
            - --keep-groups
            - --inh-caps=+ipc_lock
            - --ambient-caps=+ipc_lock
            - raybootd
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            # The Job's preStop hook runs as root, and needs KILL to end a process of uid 10001.
            capabilities: { drop: [ALL], add: [IPC_LOCK, SETUID, SETGID, KILL] }
