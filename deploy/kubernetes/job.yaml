# One command on a cluster of three pods, each of which exits with its code.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  # The pods must find each other before any of them is ready.
  publishNotReadyAddresses: true
  selector: { app: train }
  ports:
    - { name: agent, port: 1280 }
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  # raybootd knows whether the cluster or the command failed: use --retries instead.
  backoffLimit: 0
  podFailurePolicy:
    rules:
      # A pod that was evicted or preempted is replaced, and --retries runs the command again.
      - action: Ignore
        onPodConditions: [{ type: DisruptionTarget, status: "True" }]
      # Any other that was started again would only wait for peers that are gone.
      - action: FailJob
        onExitCodes: { containerName: node, operator: NotIn, values: [0] }
  template:
    metadata:
      labels: { app: train }
    spec:
      subdomain: train
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: node
          image: localhost/raybootd
          args:
            - run
            - --peers=train-[0-2].train
            - --nodes=3
            # With three voters the head's pod may be evicted too.
            - --voters=3
            - --retries=3
            - --secret-file=/run/raybootd/secret
            - --
            - python
            - -c
            - import ray; ray.init(); print(ray.cluster_resources())
          ports:
            - { name: agent, containerPort: 1280 }
          # SIGTERM to one node would stop the whole run, as its user's wish. This makes an eviction the loss of a host.
          lifecycle:
            preStop:
              exec: { command: [sh, -c, "kill -KILL $(cat /proc/1/task/1/children)"] }
          # /healthz ignores the cluster's state, so no other pod's trouble restarts this one.
          livenessProbe:
            httpGet: { path: /healthz, port: agent }
            timeoutSeconds: 5
            failureThreshold: 9
          readinessProbe:
            httpGet: { path: /readyz, port: agent }
            periodSeconds: 2
          resources:
            limits: { cpu: "2", memory: 8Gi }
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
            - { name: shm, mountPath: /dev/shm }
            - { name: secret, mountPath: /run/raybootd, readOnly: true }
      volumes:
        - { name: tmp, emptyDir: {} }
        - { name: shm, emptyDir: { medium: Memory, sizeLimit: 3Gi } }
        - { name: secret, secret: { secretName: raybootd, defaultMode: 0440 } }
