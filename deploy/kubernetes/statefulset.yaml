# A standing cluster. The first three pods vote; scale the set, and the others join or leave.
apiVersion: v1
kind: Service
metadata:
  name: ray
spec:
  clusterIP: None
  # The pods must find each other before any of them is ready.
  publishNotReadyAddresses: true
  selector: { app: ray }
  ports:
    - { name: agent, port: 1280 }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ray
spec:
  serviceName: ray
  replicas: 3
  # No pod is ready until a majority of the voters runs.
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app: ray }
  template:
    metadata:
      labels: { app: ray }
    spec:
      automountServiceAccountToken: false
      # raybootd's own grace is 30 s.
      terminationGracePeriodSeconds: 75
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: node
          image: localhost/raybootd
          args:
            - serve
            - --peers=ray-[0-2].ray
            - --secret-file=/run/raybootd/secret
          ports:
            - { name: agent, containerPort: 1280 }
          # /healthz ignores the cluster's state, so no other pod's trouble restarts this one.
          livenessProbe:
            httpGet: { path: /healthz, port: agent }
            timeoutSeconds: 5
            failureThreshold: 9
          # A spare counts, or a rolling update would wait for it for ever.
          readinessProbe:
            httpGet: { path: /readyz/or-spare, port: agent }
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
